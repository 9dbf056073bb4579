"""Getting bytes from stores and commands, through faults."""
