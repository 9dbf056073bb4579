"""The parts of a loader: its epochs, saved states, statistics and device placement."""
