"""Going on from a state although the graph, the data or the number of ranks has changed."""
