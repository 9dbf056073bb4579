"""Running torch's and torchdata's datasets and loaders together with pipes."""
