"""The loader's own work: epochs, saved states, statistics and devices."""
