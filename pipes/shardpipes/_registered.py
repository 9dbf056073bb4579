"""The modules that add to `Pipe` or to the services from the layers above them."""

from shardpipes._display import gallery, graph
from shardpipes._loader import exploring, exporting, guest
from shardpipes._writing import saving

__all__ = ["exploring", "exporting", "gallery", "graph", "guest", "saving"]
