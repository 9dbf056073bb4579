"""Importing these modules adds their methods to `Pipe`. The modules of stages are found by themselves."""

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
import shardpipes._writing.save

STAGE_PACKAGES = tuple(
    f"{shardpipes.__name__}.{name}" for name in ("_sources", "_streams", "_transforms", "_order")
)

for package in STAGE_PACKAGES:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
