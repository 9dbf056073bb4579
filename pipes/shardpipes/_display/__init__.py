"""How pipes and their results look, as text and in a notebook."""
