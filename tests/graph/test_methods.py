"""Editors and type checkers learn the methods of `Pipe` from a stub."""

import ast
import inspect

import shardpipes as sp
from support import ROOT


def test_type_checkers_see_every_built_in_stage():
    stub = ast.parse((ROOT / "pipes" / "shardpipes" / "_graph" / "methods.pyi").read_text())
    declared = {line.targets[0].id: ast.unparse(line.value) for line in stub.body[-1].body}
    registered = {
        name: f"_{method.__module__.rpartition('.')[2]}.{method.__name__}"
        for name, method in vars(sp.Pipe).items()
        if inspect.isfunction(method)
        and method.__module__.startswith("shardpipes._")
        and name[0] != "_"
        and hasattr(method, "__wrapped__")
    }
    assert declared == registered
