"""Importing these modules adds their methods to `Pipe`. The modules of stages are found by themselves."""

import importlib
import pkgutil

STAGE_PACKAGES = tuple(f"shardpipes.{name}" for name in ("_sources", "_streams", "_transforms", "_order"))

for package in STAGE_PACKAGES:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
