"""Readers of each format. All of them fill in a `Trace`."""
