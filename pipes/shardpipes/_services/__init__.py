"""Reading services: where a graph runs."""
