"""Stand-ins for a vendor's programs, as shell scripts that note how they were called."""

import os


def install(folder, monkeypatch, **scripts):
    """Put programs on the PATH. Return a function that lists their calls, each as one line."""
    folder = folder / "bin"
    folder.mkdir(exist_ok=True)
    for name, script in scripts.items():
        program = folder / name.replace("_", "-")
        program.write_text(f'#!/bin/bash\necho "{name} $*" >>"{folder}/calls"\n{script}\n')
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return lambda: (folder / "calls").read_text().splitlines()
