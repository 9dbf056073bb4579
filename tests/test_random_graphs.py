"""Random graphs give the same samples on any service, from any resume point and on any number of ranks.

`make fuzz` runs this file on many more graphs, whose number is in SHARDPIPES_FUZZ_GRAPHS.
"""

import contextlib
import inspect
import json
import logging
import os
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
from hypothesis import event, given, reject, settings
from hypothesis import strategies as st

import random_graphs
import shardpipes as sp
from random_graphs import build, cases, changeable_cases, changed, continued, expected_numbers, write_data
from shardpipes._build.tree import build as build_tree
from shardpipes._exec.read import read
from shardpipes._graph.pipe import info_of
from shardpipes._plan.planner import make_plan
from shardpipes._registered import STAGE_PACKAGES
from shardpipes._runtime.context import Context
from support import built_in_methods, ranked, shrink_sections

GRAPHS = int(os.environ.get("SHARDPIPES_FUZZ_GRAPHS") or 60)
SERVICES = {
    "in process": sp.InProcessReadingService(),
    "threads": sp.ThreadedReadingService(2),
    "processes": sp.MultiProcessingReadingService(2),
}
LEAST_ACCEPTED = {"one option": 0.4, "exclusions": 0.7, "a chain of changes": 0.6}
"""The shares of these changes that a resume must accept. Refusing them all would pass every other check."""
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


def check_services_and_resume(new_pipe, case, data, whole, error):
    """A state tells where earlier runs have left the user's objects, so the two that are compared are new."""
    service = data.draw(st.sampled_from(["threads", "processes"]), label="service")
    steps = data.draw(st.integers(0, len(whole)), label="steps")
    first, _, state = run(pipe := new_pipe(), case.seed, service, steps=steps)
    assert (first, state) == (whole[:steps], run(new_pipe(), case.seed, steps=steps)[2])
    more = data.draw(st.integers(0, len(whole) - steps), label="further steps")
    second, _, state = run(pipe, 0, data.draw(services, label="second service"), state=state, steps=more)
    rest, last_error, _ = run(pipe, 0, service, state=state)
    assert (first + second + rest, last_error) == (whole, error)


def check_ranks(pipe, case, data, expected):
    """If one rank gets through the epoch, then any number of ranks does, also when it changes on the way."""
    legs = data.draw(
        st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6)), max_size=4), label="ranks and steps"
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


def check_seeking(pipe, case, data):
    """The states that `keys_at` computes lead to the items that a run has there."""
    world_size = data.draw(st.integers(1, 3), label="ranks of the seek")
    whole, error, _ = run(pipe, case.seed, "in process", world_size - 1, world_size)
    context = Context(case.seed, 0, world_size - 1, world_size, info_of(pipe).counted)
    root, state, done = build_tree(make_plan(pipe).root), None, 0
    for count in () if error else data.draw(st.tuples(st.integers(0, 40), st.integers(1, 9)), label="seeks"):
        state, passed = root.skipped(context, state, count)
        assert passed == len(whole[done : done + count])
        done += passed
        assert [value for value, _ in read(pipe, context, state)] == whole[done:]


def check_change(pipe, case, data, folder, expected):
    """A sample that the change does not concern must come as often as ever."""
    other = data.draw(changed(case), label="changed case")
    world_size, steps = (
        data.draw(st.integers(1, 3), label="ranks"),
        data.draw(st.integers(1, 12), label="steps before"),
    )
    other_pipe, other_expected = build(other, folder), expected_numbers(other)
    seen, _, states = run_ranks(pipe, case.seed, world_size, steps=steps)
    rest, errors, _ = run_ranks(other_pipe, 0, world_size, states)
    found = seen + rest
    for n in found.keys() | expected.keys() | other_expected.keys():
        fewest, most = sorted([expected[n], other_expected[n]])
        assert (0 if errors else fewest) <= found[n] <= most, f"sample {n}"


def check_exclusion(case, data, folder, expected):
    """Samples that are excluded on resume stop coming, and all others come as often as ever."""
    of_shards = [n for n in expected if n not in random_graphs.SECOND_BRANCH]
    seen, states, ever_excluded = Counter(), None, set()
    for steps in *data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=2), label="steps"), None:
        excluded = states and data.draw(st.frozensets(st.sampled_from(of_shards)), label="excluded")
        pipe = build(replace(case, excluded=excluded), folder)
        world_size = data.draw(st.sampled_from([2, 2, 4, 1, 3]), label="ranks of the exclusion")
        found, errors, states = run_ranks(pipe, case.seed, world_size, states, steps)
        if errors:  # all that a stage has left may be bad
            return
        assert not found.keys() & (excluded or ())
        seen, ever_excluded = seen + found, ever_excluded.union(excluded or ())
    assert all(
        seen[n] <= expected[n] if n in ever_excluded else seen[n] == expected[n] for n in seen + expected
    )


def run_leg(pipe, seed, world_size, states, steps, lag):
    """Take some steps on each rank, of which the last `lag` do not show in its stream's position.

    That is how a state looks when another rank has saved it. A skip has the same effect on a state.
    """
    batches, saved = [], []
    for rank in range(world_size):
        lagging, twin = (ranked(pipe, rank, world_size, seed=seed, on_change="continue") for _ in range(2))
        for loader in (lagging, twin) if states else ():
            loader.load_state_dict(states)
        batches += islice(twin, steps and steps + lag)
        if steps and len(list(islice(iterator := iter(lagging), steps))) == steps:
            lagging.skip(lag)
            del iterator
        saved.append(json.loads(json.dumps((lagging if steps else twin).state_dict())))
    return batches, saved


def check_global_batches(case, data, folder):
    """Whatever ranks a run is resumed on, its global batches are those of one rank for each lane.

    That holds until the first lane runs out. A graph that names no lanes needs ranks that divide them.
    """
    lanes, size = case.lanes or data.draw(st.sampled_from([2, 4, 6]), label="first ranks"), 12
    singly = replace(case, batch_size=1)
    runs = [run(build(singly, folder), case.seed, "in process", lane, lanes) for lane in range(lanes)]
    expected = [item for in_turn in zip(*(items for items, _, _ in runs), strict=False) for [item] in in_turn]
    sizes = [n for n in (1, 2, 3, 4, 6) if case.lanes or lanes % n == 0]
    states, compared = None, 0
    while len(expected) >= size and compared < 4:
        world_size = data.draw(st.sampled_from(sizes if states or case.lanes else [lanes]), label="ranks")
        lag = data.draw(st.integers(0, min(len(expected) // size - 1, 1)), label="lag")
        pipe = build(replace(case, batch_size=size // world_size), folder)
        batches, states = run_leg(pipe, case.seed, world_size, states, 1, lag)
        for step in range(1 + lag):
            found, due, expected = sum(batches[step :: 1 + lag], []), expected[:size], expected[size:]
            assert Counter(found) == Counter(due)
        compared += 1 + lag
    return compared


def check_chain_of_changes(case, data, folder):
    """The model counts how often each sample is due, and knows nothing of positions.

    A sample never comes more often than it is due, and only while its shard is listed. It comes exactly that
    often if its shard is listed at the end, unless a lap of a cycle has gone by without the shard.
    """
    due, seen, states, ever_missing = expected_numbers(case), Counter(), None, set()
    legs = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=4), label="steps of each run")
    for steps in [*legs, None]:
        case = data.draw(continued(case), label="case")
        world_size, lag = data.draw(
            st.tuples(st.integers(1, 4), st.sampled_from([0, 0, 1, 3])), label="ranks and lag"
        )
        pipe, listed = built(case, folder), expected_numbers(case)
        if run(pipe, case.seed)[1] is not None:
            return
        batches, states = run_leg(pipe, case.seed, world_size, states, steps, lag)
        found = numbers_in(batches)
        assert found.keys() <= listed.keys()
        seen, ever_missing = seen + found, ever_missing | (due.keys() - listed.keys())
        assert seen <= due
        if all(state["finished"] for state in states):
            break
    has_laps = any(step.name == "cycle" for step in (*case.shard_steps, *case.steps))
    complete = listed.keys() - (ever_missing if has_laps else set())
    assert {n: seen[n] for n in complete} == {n: due[n] for n in complete}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.timeout(300 + GRAPHS * 5)
def test_every_way_of_running_a_graph_gives_its_samples():
    outcomes = Counter()

    @settings(max_examples=GRAPHS)
    @given(cases, st.data())
    def check_graphs(case, data):
        with data_of(case) as folder:
            check(case, data, folder, outcomes)

    check_graphs()
    print(outcomes)
    assert outcomes["global batches"] >= GRAPHS / 5
    for kind, least_share in LEAST_ACCEPTED.items():
        accepted, refused = outcomes[kind, "accepted"], outcomes[kind, "refused"]
        assert accepted >= max(GRAPHS / 10, least_share * (accepted + refused)), outcomes


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.timeout(300 + GRAPHS * 5)
@settings(max_examples=3 * GRAPHS)
@given(changeable_cases(), st.data())
def test_a_run_goes_on_after_any_chain_of_changes(case, data):
    with data_of(case) as folder:
        check_chain_of_changes(case, data, folder)


@contextlib.contextmanager
def data_of(case):
    logging.disable(logging.WARNING)  # the skips
    try:
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            if case.has_large_files:
                shrink_sections(patch, folder)
            write_data(case, folder)
            yield folder
    finally:
        logging.disable(logging.NOTSET)


def built(case, folder):
    try:
        return build(case, folder)
    except sp.GraphError as refusal:
        if NO_SAMPLE in str(refusal):
            reject()
        raise


@contextlib.contextmanager
def counting(outcomes, kind):
    """A change may be refused, but the test counts how many are."""
    try:
        yield
        outcome = "accepted"
    except sp.StateError:
        outcome = "refused"
    event(f"{kind}: {outcome}")
    outcomes[kind, outcome] += 1


def check(case, data, folder, outcomes):
    pipe = built(case, folder)
    whole, error, _ = run(pipe, case.seed)
    assert error is None or any(words in error for words in ("have failed", "nothing to", "nothing passed"))
    check_services_and_resume(lambda: build(case, folder), case, data, whole, error)
    check_ranks_resume(pipe, case, data)
    if case.source != "stateful":  # the loader, and not the stream, puts such an object in its place
        check_seeking(pipe, case, data)
    if error is None:
        check_skips(pipe, case, data, whole)
    if error is None and (case.lanes or random_graphs.keeps_default_lanes(case)):
        outcomes["global batches"] += check_global_batches(case, data, folder)
    if error is None and (expected := expected_numbers(case)) is not None:
        assert numbers_in(whole) == expected
        check_ranks(pipe, case, data, expected)
        with counting(outcomes, "one option"):
            check_change(pipe, case, data, folder, expected)
        if random_graphs.reads_shards(case) and expected.keys() - set(random_graphs.SECOND_BRANCH):
            with counting(outcomes, "exclusions"):
                check_exclusion(case, data, folder, expected)
        with counting(outcomes, "a chain of changes"):
            check_chain_of_changes(case, data, folder)


def test_the_random_graphs_use_every_built_in_stage():
    source = inspect.getsource(random_graphs)
    stages = {method.__name__ for method in built_in_methods(STAGE_PACKAGES).values()}
    assert "map" in stages
    assert [name for name in stages if f".{name}" not in source and name not in random_graphs.MEDIA] == []
