"""What every stage needs in order to run: its node, its context, and the checks on a resume."""
