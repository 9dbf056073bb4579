"""The loader: epochs, states and devices."""
