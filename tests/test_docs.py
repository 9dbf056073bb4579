"""The manual's links lead somewhere, and what it lists agrees with the code."""

import ast
import json
import re

import pytest

from manual import DOCS, PAGES, name_of
from support import ROOT, run_script


def links(page):
    return re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)[ )]", page.read_text())


def test_links_are_found():
    """If the pattern matched nothing, the test below would pass without a look at anything."""
    assert ("docs/reference/storage.md", "the-spool") in links(ROOT / "README.md")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.fixture(scope="module")
def strings():
    """All the string constants of the source, in one text."""
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("pipes/**/*.py"))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return "\n".join(value for value in constants if isinstance(value, str))


def test_troubleshooting_quotes_real_messages(strings):
    quoted = re.findall(r"^### `(.*)`$", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) > 15
    assert [message for message in quoted if message not in strings] == []


def test_every_environment_variable_is_listed(strings):
    listed = re.findall(
        r"^\| `(SHARDPIPES_\w+)`", (DOCS / "reference/environment.md").read_text(), re.MULTILINE
    )
    assert set(listed) == set(re.findall(r"SHARDPIPES_\w+", strings))


@pytest.fixture(scope="module")
def fresh():
    """What a new interpreter sees. In this one, tests have registered stages and imported other libraries."""
    script = """
        import json, sys
        import shardpipes as sp, shardpipes.dataloader2
        from torch.utils.data.datapipes.iter import IterableWrapper

        pipe, imported = sp.from_iterable(range(3)), {}
        for graph in (pipe.map(abs), pipe.to_datapipe(), IterableWrapper(range(3))):
            with sp.DataLoader2(graph, reading_service=sp.MultiProcessingReadingService(1)) as loader:
                assert list(loader) == [0, 1, 2]
                loader.load_state_dict(loader.state_dict())
        imported["by loaders"] = "torchdata" in sys.modules
        pipe.to_node()
        imported["by to_node"] = "torchdata" in sys.modules

        import api_reference
        print(json.dumps({"torchdata imported": imported, "reference": api_reference.render()}))
    """
    return json.loads(run_script(script))


def test_the_reference_is_the_public_surface(fresh):
    """If a name is new on purpose, run tests/api_reference.py. None may go or change once it is released."""
    assert (ROOT / "docs" / "api.md").read_text() == fresh["reference"]


def test_torchdata_is_imported_only_when_it_is_used(fresh):
    assert fresh["torchdata imported"] == {"by loaders": False, "by to_node": True}
