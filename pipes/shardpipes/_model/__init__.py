"""The plain data that the other layers pass around: items, references, states and seeds."""
