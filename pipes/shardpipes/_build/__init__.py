"""Turning a plan into the tree that runs, and asking that tree for lengths."""
