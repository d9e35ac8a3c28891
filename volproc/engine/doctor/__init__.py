"""`volproc doctor`: finding out, before a run, whether its workers will have what they need.

1. `examination.examine` checks the driver's side, and leaves a `findings.Request` in a scratch folder.
2. It has each launcher start one job, which runs `probe` in place of a worker.
3. The probe makes its checks, and leaves a `findings.Finding` for each in the folder.
"""
