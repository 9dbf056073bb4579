"""The built-in stages, in folders that follow the order in which data meets them."""
