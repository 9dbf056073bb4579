"""Torch datapipes, and the loader and the reading services of torchdata 0.9."""
