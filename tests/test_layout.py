"""Rules about the source as a whole."""

import ast
import inspect

import pytest

import shardpipes as sp
from support import ROOT

SOURCE = ROOT / "pipes" / "shardpipes"
MAY_IMPORT = {
    "_storage": set(),
    "_codecs": set(),
    "_core": set(),
    "_stages": {"_core", "_storage", "_codecs"},
    "_services": {"_core", "_storage"},
    "_display": {"_core", "_codecs", "_stages"},
    "_loader": {"_core", "_services", "_display"},
    "_writing": {"_core", "_storage", "_codecs", "_services", "_loader"},
    "_cli": {"_writing", "_core", "_storage", "_codecs", "_stages", "_services", "_loader", "_display"},
}


def imported_modules(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported_modules(child)


def private_parts_used(folder):
    modules = [
        name for path in folder.rglob("*.py") for name in imported_modules(ast.parse(path.read_text()))
    ]
    assert modules
    return {name.split(".")[1] for name in modules if name.startswith("shardpipes._")}


def test_every_private_part_has_its_place_among_the_layers():
    names = {path.name for path in SOURCE.glob("_[a-z]*")}
    assert names == {*MAY_IMPORT, "_errors.py", "_traffic.py", "_registered.py"}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    assert private_parts_used(SOURCE / layer) - {layer, "_errors", "_traffic"} <= MAY_IMPORT[layer]


def test_named_graphs_use_the_public_api_alone():
    assert private_parts_used(ROOT / "graphs") == set()


def test_type_checkers_see_every_built_in_stage():
    [declarations] = [n for n in ast.parse(inspect.getsource(sp.Pipe)).body[0].body if isinstance(n, ast.If)]
    declared = {line.targets[0].id: ast.unparse(line.value) for line in declarations.body}
    registered = {
        name: f"{method.__module__.rpartition('.')[2]}.{method.__name__}"
        for name, method in vars(sp.Pipe).items()
        if inspect.isfunction(method)
        and method.__module__.startswith("shardpipes._")
        and name[0] != "_"
        and hasattr(method, "__wrapped__")
    }
    assert declared == registered
