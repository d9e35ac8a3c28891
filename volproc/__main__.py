"""`python -m volproc`."""

from volproc.cli import main

main()
