"""What stages need in order to run, and the operators that the planner adds by itself."""
