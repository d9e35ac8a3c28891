"""Planning, running and the worker loop."""
