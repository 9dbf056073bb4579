import io
import json
import random
import shutil
from itertools import islice

import pytest
import torch

import shardpipes as sp
from support import ROOT, epochs, loader, number, numbered_shards

STEPS = 8


def training(folder, buffer=5):
    return (
        sp.list_shards(folder)
        .detshuffle()
        .sharding_filter()
        .load_tar(interleave=2)
        .group_by_key()
        .detshuffle(buffer)
        .map(lambda sample: [number(sample), random.randrange(1000)])
        .batch(3)
    )


def train(running, steps):
    """An ordinary loop over three epochs, which stops after `steps` batches."""
    seen = []
    for epoch in range(running.epoch, 3):
        running.set_epoch(epoch)
        if steps == 0:
            break
        for batch in running:
            seen.append(batch)
            if len(seen) == steps:
                return seen
    return seen


@pytest.mark.parametrize(
    "stops", [[0], [1], [3], [STEPS], [STEPS + 2], [2 * STEPS], [3, 2], [3, 0, STEPS - 3, 1, STEPS]], ids=str
)
@pytest.mark.parametrize("workers", [(0, 2), (2, 0), (7, 1)], ids=str)
def test_a_stopped_run_goes_on_as_the_unbroken_one(numbered, stops, workers):
    unbroken = [batch for epoch in epochs(training(numbered), 3, seed=9) for batch in epoch]
    seen, state = [], None
    for leg, steps in enumerate([*stops, None]):
        with loader(training(numbered), workers[leg % 2], seed=0 if leg else 9) as running:
            if state is not None:
                running.load_state_dict(state)
            seen += train(running, steps)
            state = json.loads(json.dumps(running.state_dict()))
    assert len(unbroken) == 3 * STEPS
    assert seen == unbroken


def test_a_whole_graph_resumes_at_every_step(numbered):
    services = sp.MultiProcessingReadingService(3), sp.MultiProcessingReadingService(2, "spawn")
    sp.testing.assert_resumable(training(numbered), reading_service=services[0], resume_service=services[1])


def state_after(pipe, steps, **options):
    running = loader(pipe, **options)
    list(islice(running, steps))
    return running.state_dict()


def test_a_state_loads_with_weights_only(numbered):
    file = io.BytesIO()
    torch.save({"loader": state_after(training(numbered), 3)}, file)
    running = loader(training(numbered))
    running.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["loader"])
    assert list(running) == list(training(numbered))[3:]


def test_a_state_follows_data_that_has_moved(numbered, tmp_path):
    running = loader(training(shutil.copytree(numbered, tmp_path / "elsewhere")))
    running.load_state_dict(state_after(training(numbered), 3))
    assert list(running) == list(training(numbered))[3:]


def test_naming_the_restored_seed_and_epoch_keeps_the_position_and_another_drops_it(numbered):
    first, second = epochs(training(numbered), seed=4)
    running, state = loader(training(numbered)), state_after(training(numbered), 3, seed=4)
    running.load_state_dict(state)
    running.seed(4)
    running.set_epoch(0)
    assert list(running) == first[3:]
    running.set_epoch(0)
    assert list(running) == first
    running.load_state_dict(state)
    running.set_epoch(1)
    assert list(running) == second


def test_a_state_of_another_graph_or_other_data_names_the_difference(numbered, tmp_path):
    state = state_after(training(numbered), 3)
    others = {
        "buffer_size changed from 5 to 6": training(numbered, buffer=6),
        "are now .* header": training(numbered).header(4),
        "number of shards changed from 5 to 2": training(numbered_shards(tmp_path / "a", [7, 1])),
        "shard sizes changed": training(numbered_shards(tmp_path / "b", [7, 1, 0, 10, 50])),
    }
    for message, pipe in others.items():
        with pytest.raises(sp.StateError, match=message):
            loader(pipe).load_state_dict(state)


def test_a_damaged_state_is_refused_and_changes_nothing(numbered):
    state, running = state_after(training(numbered), 3), loader(training(numbered))
    damaged = [None, {}, {**state, "version": 99}, {**state, "epoch": "1"}]
    damaged += [{k: v for k, v in state.items() if k != name} for name in state]
    damaged += [{**state, name: value[:-2]} for name, value in state.items() if isinstance(value, str)]
    for wrong in damaged:
        with pytest.raises(sp.StateError):
            running.load_state_dict(wrong)
    assert list(running) == list(training(numbered))


def test_the_golden_state_and_order_still_hold(numbered):
    """Users' checkpoints depend on both. If this fails, the state needs a new version and a migration."""
    golden = json.loads((ROOT / "tests/golden/state-v1.json").read_text())
    assert epochs(training(numbered), seed=7) == golden["epochs"]
    running = loader(training(numbered))
    running.load_state_dict(golden["state after 3 steps"])
    assert [list(running), list(running)] == [golden["epochs"][0][3:], golden["epochs"][1]]


def test_a_loaded_position_is_never_dropped_without_a_word():
    pipe = sp.from_iterable(range(10)).detshuffle()
    first, second = sp.DataLoader2(pipe, seed=1), sp.DataLoader2(pipe)
    list(first)
    given = list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    with pytest.raises(sp.StateError, match="loader.epoch"):
        second.set_epoch(0)
    with pytest.raises(sp.StateError, match="seed"):
        second.seed(2)
    second.seed(1)
    second.set_epoch(1)
    assert sorted([*given, *second]) == list(range(10))
    second.set_epoch(0)  # now that it has been used
    assert len(list(second)) == 10
