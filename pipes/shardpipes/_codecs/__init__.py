"""Decoding bytes into values, and encoding values as bytes. This package knows nothing of graphs."""
