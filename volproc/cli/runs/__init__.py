"""The commands that look after a run: `status`, `resume`, `worker` and `clean`."""
