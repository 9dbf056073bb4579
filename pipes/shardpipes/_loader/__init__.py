"""`DataLoader2` and its parts: epochs, saved states, statistics and device placement."""
