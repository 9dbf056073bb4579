"""Running programs, which are chains of functions of one item, on blocks of items."""
