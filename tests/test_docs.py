"""The examples in the documentation run, and its links lead somewhere."""

import re
import shutil

import pytest

from support import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, pictures, tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(6):
        shutil.copy(pictures / f"{number % 3}.tar", tmp_path / "data" / f"train-{number:03d}.tar")
    assert run_script("\n".join([*examples(page), "print('done')"]), cwd=tmp_path).endswith("done\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)[ )]", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_reference_is_the_public_surface():
    """If a name is new on purpose, run tests/api_reference.py. None may go or change once it is released."""
    fresh = run_script("import api_reference; print(api_reference.render(), end='')")  # tests register stages
    assert (ROOT / "docs" / "api.md").read_text() == fresh


def test_each_answer_of_the_faq_names_a_test_that_exists():
    rows = [line for line in (ROOT / "docs" / "faq.md").read_text().splitlines() if line.startswith("| ")]
    answers = [row for row in rows if not row.startswith("| Question")]
    assert len(answers) > 20
    for row in answers:
        path, name = re.search(r'\]\((\.\./tests/\S+) "(test_\w+)"\)', row).groups()
        assert f"def {name}(" in (ROOT / "docs" / path).read_text()
