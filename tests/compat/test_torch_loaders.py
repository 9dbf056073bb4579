"""A pipe under torch's `DataLoader`, and torchdata's `StatefulDataLoader` and nodes."""

import json
import multiprocessing
import random
from itertools import islice

import pytest
import webdataset
from torch.utils.data import ChainDataset, DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from support import ROOT, epochs, number


def graph(urls):
    pipe = sp.list_shards(urls).detshuffle().sharding_filter().load_tar(interleave=2).group_by_key()
    return pipe.detshuffle(5).map(lambda sample: (number(sample), random.random())).batch(2)


def plain(pipe, workers, kind=DataLoader, **options):
    return kind(pipe, batch_size=None, collate_fn=list, num_workers=workers, **options)


@pytest.mark.parametrize(
    ("workers", "context", "persistent"),
    [(0, None, False), (2, "fork", False), (2, "fork", True), (1, "spawn", True)],
)
def test_workers_see_set_epoch(numbered, workers, context, persistent):
    pipe = graph(numbered)
    running = plain(pipe, workers, multiprocessing_context=context, persistent_workers=persistent)
    found = [list(running)]
    pipe.set_epoch(1)
    assert [*found, list(running)] == epochs(pipe) != found * 2


@pytest.mark.parametrize(
    ("workers", "context", "persistent"),
    [(0, None, False), (2, "fork", False), (2, "fork", True), (1, "spawn", True)],
)
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_each_pass_is_the_next_epoch_but_a_look_is_no_pass(numbered, kind, workers, context, persistent):
    pipe = graph(numbered)
    running = plain(pipe, workers, kind, multiprocessing_context=context, persistent_workers=persistent)
    next(iter(running))
    expected = epochs(pipe, 3)
    assert [list(running) for _ in range(3)] == expected
    pipe.set_epoch(1)
    assert [list(running), list(running)] == expected[1:]
    assert list(pipe) == list(pipe) == expected[1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [3, None])
def test_a_stateful_loader_goes_on_to_the_epoch_after_the_loaded_one(numbered, workers, steps):
    first, second = (plain(graph(numbered), workers, StatefulDataLoader) for _ in range(2))
    given = [*first, *islice(first, steps)]
    second.load_state_dict(first.state_dict())
    given += [*second, *second] if steps else second
    assert given == sum(epochs(graph(numbered), 3), [])


def test_spawned_workers_may_get_shared_values_of_the_users_too():
    dataset = ChainDataset([sp.from_iterable(range(2)), sp.from_iterable([2])])
    dataset.counter = multiprocessing.RawValue("i")
    assert list(DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")) == [0, 1, 2]


def test_workers_split_shards_that_each_would_otherwise_download(bulky, web):
    web.folder = bulky
    pipe = graph([f"{web.url}/s-0.tar", f"{web.url}/s-2.tar"])
    assert sorted(n for batch in plain(pipe, 2) for n, _ in batch) == [*range(200), *range(220, 400)]
    size = sum((bulky / name).stat().st_size for name in ("s-0.tar", "s-2.tar"))
    assert sum(request.size for request in web.requests) < 1.01 * size
    assert len(list(plain(pipe.with_epoch(5), 2))) == 5


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_at_every_step_from_the_pipes_own_state(numbered, workers):
    pipe = graph(numbered).flatmap(lambda batch: [batch, batch[:1]]).header(9)
    pipe.set_epoch(3)
    running = plain(pipe, workers, StatefulDataLoader)
    steps = [(batch, running.state_dict()) for batch in running]
    assert len(steps) == 9
    assert "shardpipes-iterator" in repr(steps[0][1])
    pipe.set_epoch(0)
    for at, (_, state) in enumerate(steps, 1):
        resumed = plain(pipe, workers, StatefulDataLoader)
        resumed.load_state_dict(state)
        assert list(resumed) == [batch for batch, _ in steps[at:]]


def test_an_iterators_state_keeps_its_format(numbered):
    golden = json.loads((ROOT / "tests" / "golden" / "iterator-v1.json").read_text())
    items = iter(graph(numbered))
    items.load_state_dict(golden["state"])
    assert [n for batch in items for n, _ in batch] == golden["rest"]
    with pytest.raises(sp.StateError, match="is that of worker 1 of 2"):
        items.load_state_dict({**golden["state"], "reader": "worker 1 of 2 on rank 0 of 1"})
    with pytest.raises(sp.StateError, match="n changed from 2 to 3"):
        iter(graph(numbered)._inputs[0].batch(3)).load_state_dict(golden["state"])


@pytest.mark.parametrize("workers", [0, 2])
def test_to_datapipe_is_seeded_each_epoch_and_split_once(numbered, workers):
    running = plain(graph(numbered).to_datapipe().unbatch(), workers, persistent_workers=workers > 0)
    first, second = ([n for n, _ in running] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second


def test_to_node_has_epochs_and_a_state(numbered):
    def built():
        node = graph(numbered).to_node(sp.MultiProcessingReadingService(1), seed=2)
        return nodes.Loader(nodes.Mapper(node, tuple))

    expected = [list(map(tuple, epoch)) for epoch in epochs(graph(numbered), 3, seed=2)]
    running = built()
    assert list(running) == expected[0]
    between = running.state_dict()
    assert list(islice(running, 4)) == expected[1][:4]
    for state, rest in ((running.state_dict(), expected[1][4:]), (between, expected[1])):
        resumed = built()
        resumed.load_state_dict(state)
        assert [list(resumed), list(resumed)] == [rest, expected[2]]


def test_a_second_split_among_workers_is_refused(numbered):
    pipe = graph(numbered)
    for twice in (
        IterableWrapper(pipe).sharding_filter(),
        webdataset.DataPipeline(pipe, webdataset.split_by_worker),
    ):
        with pytest.raises(Exception, match="would split it again"):
            list(plain(twice, 2))
    with pytest.raises(RuntimeError, match="Sharding twice"):
        list(plain(pipe.to_datapipe().sharding_filter(), 0))
    with pytest.raises(sp.GraphError, match="another loader's workers"):
        list(plain(sp.DataLoader2(pipe).dataset, 1))
