"""bsub, bjobs and bkill that start real processes, and take only the flags that IBM documents."""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

home, (tool, *words) = Path(os.environ["LSF_STAND_IN"]), sys.argv[1:]
parser = argparse.ArgumentParser(allow_abbrev=False)
if tool == "bsub":
    for flag in ("-J", "-o", "-n", "-gpu", "-M", "-R", "-W", "-q", "-P"):
        parser.add_argument(flag)
    flags = vars(parser.parse_args(words))
    job = len(list(home.glob("*.json"))) + 100
    (home / f"{job}.sh").write_text(sys.stdin.read())
    started = subprocess.Popen(
        ["bash", "-c", 'bash "$0.sh"; echo $? >"$0.status"', home / str(job)],
        env=os.environ | {"LSB_JOBID": str(job)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    (home / f"{job}.json").write_text(json.dumps(flags | {"pid": started.pid}))
    print(f"Job <{job}> is submitted to queue <normal>.")
elif tool == "bjobs":
    assert words[:2] == ["-noheader", "-o"]
    for job in words[3:]:
        status = home / f"{job}.status"
        code = status.read_text().strip() if status.exists() else ""
        fields = {"jobid": job, "stat": {"": "RUN", "0": "DONE"}.get(code, "EXIT"), "exit_code": code}
        if code == "137":
            fields["exit_reason"] = "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit"
        print(*(fields.get(name) or "-" for name in words[2].split()))
else:
    for job in words:
        if not (home / f"{job}.status").exists():
            os.killpg(json.loads((home / f"{job}.json").read_text())["pid"], signal.SIGKILL)
            (home / f"{job}.status").write_text("130")
