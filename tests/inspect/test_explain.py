"""`explain` shows the plan that a loader would run."""

import re
import textwrap

import psutil
import pytest

import shardpipes as sp
from support import ROOT, command, samples

NUMBERS = sp.from_iterable(range(8))


def steps(text):
    return re.findall(r"^ *\d+\. (\w+)  (.*?)(?:\(\w+=.*)?$", text, re.MULTILINE)


def test_the_documentation_shows_the_real_text(pictures):
    pipe = sp.list_shards(pictures, index=False).sharding_filter().load_tar().group_by_key()
    text = (
        pipe.decode(on_error="skip")
        .to_tuple("cls")
        .batch(8)
        .collate()
        .explain(sp.MultiProcessingReadingService(2))
    )
    shown = text.replace("3 shards from '0.tar'", "6 shards from 'train-000.tar'")
    assert f"```text\n{shown}\n```" in (ROOT / "docs" / "reference" / "inspection.md").read_text()
    assert repr(text) == str(text)


@pytest.mark.parametrize(
    ("service", "ordering", "programs"),
    [
        (None, "trainer", "trainer"),
        (sp.MultiProcessingReadingService(0), "trainer", "trainer"),
        (sp.ThreadedReadingService(2), "trainer", "workers"),
        (sp.RayReadingService(2, address="127.0.0.1:1"), "trainer", "workers"),
        (sp.MultiProcessingReadingService(2), "planner", "workers"),
        (
            sp.SequentialReadingService(sp.DistributedReadingService(), sp.MultiProcessingReadingService(2)),
            "planner",
            "workers",
        ),
    ],
)
def test_each_service_places_the_steps_and_none_is_started(service, ordering, programs):
    def never(item):
        raise AssertionError

    before = psutil.Process().children()
    found = steps(NUMBERS.map(never).explain(service))
    assert found == [(ordering, "from_iterable"), (programs, "map(never)"), ("trainer", "your loop")]
    assert set(psutil.Process().children()) <= set(before)


def test_stages_that_a_service_adds_after_the_workers_run_in_the_trainer():
    class Batching(sp.ReadingServiceInterface):
        def initialize(self, datapipe):
            return datapipe.batch(2)

    text = NUMBERS.map(abs).explain(
        sp.SequentialReadingService(sp.MultiProcessingReadingService(1), Batching())
    )
    assert steps(text)[1:3] == [("workers", "map(abs)"), ("trainer", "batch")]
    assert "When an epoch is resumed on another number of ranks, stage batch: a reading service adds" in text


def test_branches_are_numbered_and_problems_are_listed():
    expected = """\
        1. trainer  from_iterable(length=8)
        2. trainer  sharding_filter
                      Split: every rank goes through all items, and they take one each in turn.
        3. trainer  from_iterable(length=8)
        4. trainer  concat of steps 2, 3
        5. trainer  your loop

        On several ranks, stage concat: its input number 2 is not split among the ranks"""
    assert NUMBERS.sharding_filter().concat(NUMBERS).explain().startswith(textwrap.dedent(expected))
    assert NUMBERS.explain().endswith("which a loader needs on several ranks.")


def test_it_says_how_shards_are_split_and_when_they_are_downloaded(numbered, web):
    web.folder = numbered
    assert (
        "by their numbers of samples"
        in sp.list_shards(numbered, index=True).sharding_filter().load_tar().explain()
    )
    assert "by their sizes" in sp.list_shards(numbered, index=False).sharding_filter().load_tar().explain()
    assert "only once the filter asks" in samples(f"{web.url}/000.tar").filter(bool).explain()


def test_a_split_after_decoding_is_pointed_out(numbered):
    warning = "Every rank therefore decodes all of the data."
    assert warning in samples(numbered).decode().sharding_filter().explain()
    assert warning not in samples(numbered).sharding_filter().decode().explain()


def test_a_functions_name_cannot_steer_the_terminal():
    def named(item):
        return item

    named.__name__ = "\x1b[2J"
    assert "map(\\x1b[2J)" in NUMBERS.map(named).explain()


def test_the_command_prints_the_plan_of_a_named_graph(pictures):
    result = command(
        "explain", "image_classification", pictures, "--workers", 2, "--batch-size", 4, "-o", "on_error=skip"
    )
    pipe = sp.graph("image_classification", pictures, batch_size=4, on_error="skip")
    assert (result.returncode, result.stdout) == (0, f"{pipe.explain(sp.MultiProcessingReadingService(2))}\n")
    assert "run on chunks of 4 items" in result.stdout
