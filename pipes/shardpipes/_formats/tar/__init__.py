"""Everything that is particular to WebDataset tar files."""
