"""From bytes to values. Knows nothing of graphs."""
