"""Readers, writers and metadata dialects."""
