"""Rules about the source as a whole, besides the order of the layers, which import-linter checks."""

import ast

import grimp

import shardpipes as sp
from support import ROOT

SOURCE = ROOT / "pipes" / "shardpipes"


def test_no_import_circle_has_more_than_five_modules():
    graph = grimp.build_graph("shardpipes", cache_dir=None)
    circles = [
        graph.find_upstream_modules(name) & graph.find_downstream_modules(name) | {name}
        for name in graph.modules
    ]
    assert len(circles) > 200
    assert [circle for circle in circles if len(circle) > 5] == []


def test_only_the_graph_layer_touches_the_private_attributes_of_a_pipe():
    private = {name for name in vars(sp.from_iterable([])) if name.startswith("_")}
    users = {
        path.relative_to(SOURCE).parts[0]
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    }
    assert users == {"_graph"}
