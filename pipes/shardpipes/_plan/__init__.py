"""The passes that turn a graph into a plan, which says what will run and where. Nothing here runs."""
