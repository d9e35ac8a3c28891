"""Lazy results, the stages that make them, and their recipes."""
