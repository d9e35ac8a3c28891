"""The work folder beside each output, through which drivers, workers and commands find each other.

During a run:

1. `folder.WorkFolder` takes the output's lock from `locks`, and fences off the workers of earlier runs.
2. `ledgers` opens the ledger that belongs to the folder.
3. `saved_plan` pickles the operations, and `settings` stores the options of the run.
4. The driver posts a `board.Board`, which tells the workers what to do. `joining` is their side of it.
5. A worker that may be broken answers with a `faults.Fault`.

Afterwards, `locate` finds the work folder from the path of an output, and `clean` empties it.
"""
