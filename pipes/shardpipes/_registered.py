"""Importing these modules adds their methods to `Pipe`. Every module of `_stages` is found by itself."""

import importlib
import pkgutil

import shardpipes._compat.bare_pipe
import shardpipes._compat.ported.keywords
import shardpipes._compat.torchdata.adapter
import shardpipes._compat.torchdata.exports
import shardpipes._inspect.dry_run
import shardpipes._inspect.explain
import shardpipes._inspect.gallery
import shardpipes._inspect.graph_view
import shardpipes._inspect.keys
import shardpipes._inspect.profile
import shardpipes._stages
import shardpipes._writing.save

for module in pkgutil.walk_packages(shardpipes._stages.__path__, "shardpipes._stages."):
    importlib.import_module(module.name)
