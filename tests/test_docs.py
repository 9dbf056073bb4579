"""The examples in the documentation run, and its links lead somewhere."""

import json
import re
import shutil

import pytest

from support import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def links(page):
    return re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)[ )]", page.read_text())


def test_examples_and_links_are_found():
    """If a pattern matched nothing, the tests below would pass without a look at anything."""
    assert "import shardpipes" in examples(ROOT / "README.md")[0]
    assert ("migrating.md", "from-torchdata-09") in links(ROOT / "docs" / "loader.md")


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, pictures, tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(6):
        shutil.copy(pictures / f"{number % 3}.tar", tmp_path / "data" / f"train-{number:03d}.tar")
    assert run_script("\n".join([*examples(page), "print('done')"]), cwd=tmp_path).endswith("done\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
