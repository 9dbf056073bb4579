"""How the ranks of a job agree on their steps and share their positions."""
