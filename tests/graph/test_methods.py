"""Editors and type checkers learn the methods of `Pipe` from a stub."""

import ast

from support import ROOT, built_in_methods


def test_type_checkers_see_every_built_in_stage():
    stub = ast.parse((ROOT / "pipes" / "shardpipes" / "_graph" / "methods.pyi").read_text())
    declared = {
        line.targets[0].id: ast.unparse(line.value)
        for line in stub.body[-1].body
        if isinstance(line, ast.Assign)
    }
    registered = {
        name: f"_{method.__module__.rpartition('.')[2]}.{method.__name__}"
        for name, method in built_in_methods().items()
    }
    assert declared == registered
