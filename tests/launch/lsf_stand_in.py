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
    assert words[:3] == ["-noheader", "-o", "jobid stat"]
    for job in words[3:]:
        status = home / f"{job}.status"
        print(job, "RUN" if not status.exists() else "DONE" if status.read_text().strip() == "0" else "EXIT")
else:
    for job in words:
        if not (home / f"{job}.status").exists():
            os.killpg(json.loads((home / f"{job}.json").read_text())["pid"], signal.SIGKILL)
            (home / f"{job}.status").write_text("130")
