"""Graphs, and how they run. Knows no particular stage, storage or service."""
