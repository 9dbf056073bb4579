"""Ways to look at a pipe: its graph, its plan, its first items, its speed and a dry run."""
