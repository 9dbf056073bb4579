"""Random graphs give the same samples on any service, from any resume point and on any number of ranks.

`make fuzz` runs this file on many more graphs, whose number is in SHARDPIPES_FUZZ_GRAPHS.
"""

import inspect
import json
import logging
import os
import tempfile
from collections import Counter
from itertools import islice

import pytest
from hypothesis import event, given, reject, settings
from hypothesis import strategies as st

import random_graphs
import shardpipes as sp
from random_graphs import build, cases, changed, expected_numbers, write_data
from support import built_in_methods

GRAPHS = int(os.environ.get("SHARDPIPES_FUZZ_GRAPHS") or 60)
SERVICES = {
    "in process": sp.InProcessReadingService(),
    "threads": sp.ThreadedReadingService(2),
    "processes": sp.MultiProcessingReadingService(2),
}
NO_SAMPLE = "its shards hold no sample"

services = st.sampled_from(["in process", "in process", "threads", "processes"])


def run(pipe, seed, service="in process", rank=0, world_size=1, state=None, steps=None):
    """One rank's items, the error that ended them if any, and its state after them."""
    split = sp.DistributedReadingService(rank=rank, world_size=world_size, uneven="allow")
    services = sp.SequentialReadingService(split, SERVICES[service])
    with sp.DataLoader2(pipe, reading_service=services, seed=seed) as loader:
        if state is not None:
            loader.load_state_dict(state)
            loader.set_epoch(0)
        items, error = [], None
        try:
            items.extend(islice(loader, steps))
        except (sp.SampleError, sp.ShardError) as caught:
            error = str(caught)
        return items, error, json.loads(json.dumps(loader.state_dict()))


def numbers_in(items):
    return Counter(n for batch in items for n, _ in batch)


def run_ranks(pipe, seed, world_size, states=None, steps=None):
    """The samples of all ranks together, the errors among them, and their states."""
    runs = [run(pipe, seed, "in process", rank, world_size, states, steps) for rank in range(world_size)]
    numbers = numbers_in(batch for items, _, _ in runs for batch in items)
    return numbers, [error for _, error, _ in runs if error], [state for _, _, state in runs]


def check_services_and_resume(pipe, case, data, whole, error):
    service = data.draw(st.sampled_from(["threads", "processes"]), label="service")
    steps = data.draw(st.integers(0, len(whole)), label="steps")
    first, _, state = run(pipe, case.seed, service, steps=steps)
    assert (first, state) == (whole[:steps], run(pipe, case.seed, steps=steps)[2])
    more = data.draw(st.integers(0, len(whole) - steps), label="further steps")
    second, _, state = run(pipe, 0, data.draw(services, label="second service"), state=state, steps=more)
    rest, last_error, _ = run(pipe, 0, service, state=state)
    assert (first + second + rest, last_error) == (whole, error)


def check_ranks(pipe, case, data, expected):
    """If one rank gets through the epoch, then any number of ranks does, also when it changes on the way."""
    legs = data.draw(
        st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6)), max_size=2), label="ranks and steps"
    )
    seen, states = Counter(), None
    for world_size, steps in [*legs, (data.draw(st.integers(2, 7), label="last world size"), None)]:
        numbers, errors, states = run_ranks(pipe, case.seed, world_size, states, steps)
        assert errors == []
        seen += numbers
    assert seen == expected


def check_ranks_resume(pipe, case, data):
    world_size = data.draw(st.integers(2, 4), label="world size")
    rank, steps = (
        data.draw(st.integers(0, world_size - 1), label="rank"),
        data.draw(st.integers(0, 9), label="its steps"),
    )
    whole, error, _ = run(pipe, case.seed, "in process", rank, world_size)
    first, _, state = run(pipe, case.seed, "in process", rank, world_size, steps=steps)
    rest, last_error, _ = run(pipe, 0, data.draw(services, label="its service"), rank, world_size, state)
    assert (first + rest, last_error) == (whole, error)


def check_skips(pipe, case, data, whole):
    """A skip before or within a pass leaves out those items alone, and so does a state saved after it."""
    before, count = data.draw(
        st.tuples(st.integers(0, len(whole)), st.integers(1, 6)), label="steps and skip"
    )
    service = SERVICES[data.draw(services, label="service of the skip")]
    with sp.DataLoader2(pipe, reading_service=service, seed=case.seed) as loader:
        first = list(islice(iterator := iter(loader), before))
        loader.skip(count)
        state = json.loads(json.dumps(loader.state_dict()))
        assert first + list(iterator) == whole[:before] + whole[before + count :]
    assert run(pipe, 0, state=state)[0] == whole[before + count :]


def check_change(pipe, case, data, folder, expected):
    """A sample that the change does not concern must come as often as ever, unless the state is refused."""
    other = data.draw(changed(case), label="changed case")
    world_size, steps = (
        data.draw(st.integers(1, 3), label="ranks"),
        data.draw(st.integers(1, 12), label="steps before"),
    )
    other_pipe, other_expected = build(other, folder), expected_numbers(other)
    seen, _, states = run_ranks(pipe, case.seed, world_size, steps=steps)
    try:
        rest, errors, _ = run_ranks(other_pipe, 0, world_size, states)
    except sp.StateError:
        event("a change was refused")
        return
    event("a change was accepted")
    found = seen + rest
    for n in found.keys() | expected.keys() | other_expected.keys():
        fewest, most = sorted([expected[n], other_expected[n]])
        assert (0 if errors else fewest) <= found[n] <= most, f"sample {n}"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.timeout(300 + GRAPHS * 5)
@settings(max_examples=GRAPHS)
@given(cases, st.data())
def test_every_way_of_running_a_graph_gives_its_samples(case, data):
    logging.disable(logging.WARNING)  # the skips
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_data(case, folder)
            check(case, data, folder)
    finally:
        logging.disable(logging.NOTSET)


def check(case, data, folder):
    try:
        pipe = build(case, folder)
    except sp.GraphError as refusal:
        if NO_SAMPLE in str(refusal):
            reject()
        raise
    whole, error, _ = run(pipe, case.seed)
    assert error is None or any(words in error for words in ("have failed", "nothing to", "nothing passed"))
    check_services_and_resume(pipe, case, data, whole, error)
    check_ranks_resume(pipe, case, data)
    if error is None:
        check_skips(pipe, case, data, whole)
    if error is None and (expected := expected_numbers(case)) is not None:
        assert numbers_in(whole) == expected
        check_ranks(pipe, case, data, expected)
        check_change(pipe, case, data, folder, expected)


def test_the_random_graphs_use_every_built_in_stage():
    source = inspect.getsource(random_graphs)
    stages = {method.__name__ for method in built_in_methods("shardpipes._stages").values()}
    assert "map" in stages
    assert [name for name in stages if f".{name}" not in source and name not in random_graphs.MEDIA] == []
