"""The graph as the user wrote it: pipes, their stages, and the registries of names."""
