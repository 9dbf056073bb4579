"""What `DataLoader2` does so that Lightning and Accelerate can drive it."""
