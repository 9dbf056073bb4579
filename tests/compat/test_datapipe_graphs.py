"""Unusual graphs of torch datapipes give the items that torchdata 0.9 gives, or say why they do not."""

import os
import random
import threading
from itertools import islice

import psutil
import pytest
import webdataset
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

import shardpipes as sp
from datapipes import Once, SplitsByWorker, Sums
from support import epochs, loader, number, ranked

ALL = list(range(23))
UNWARNED = pytest.mark.filterwarnings("error:.*(sharding_filter|replicable)")
pytestmark = pytest.mark.filterwarnings("ignore:.* function is not supported by pickle")


def sharded(count=23, group=None):
    return IterableWrapper(range(count)).sharding_filter(group)


def web_dataset(folder, **options):
    urls = sorted(map(str, folder.glob("*.tar")))
    return IterableWrapper(webdataset.WebDataset(urls, shardshuffle=False, empty_check=False, **options))


@UNWARNED
def test_a_dataset_that_splits_itself_by_worker_is_split_once(numbered):
    assert epochs(IterableWrapper(SplitsByWorker(23)).sharding_filter(), 2, 2) == [ALL, ALL]
    assert epochs(web_dataset(numbered).sharding_filter().map(number), 1, 2) == [ALL]
    assert epochs(IterableWrapper(sp.from_iterable(ALL)).sharding_filter(), 1, 2) == [ALL]
    assert epochs(sharded(2).map(lambda _: get_worker_info()), 1, 2) == [[None, None]]


@UNWARNED
def test_an_exported_pipe_is_split_among_ranks_and_workers():
    graph = sp.from_iterable(ALL).sharding_filter().to_datapipe().map(lambda n: (n, os.getpid()))
    found = [pair for rank in range(2) for pair in ranked(graph, rank, 2, workers=2)]
    assert sorted(n for n, _ in found) == ALL
    assert len({pid for _, pid in found}) == 4


class OwnOrder(IterableDataset):
    def __iter__(self):
        return iter(random.sample(ALL, len(ALL)))


@pytest.mark.parametrize(
    "graph",
    [
        IterableWrapper(SplitsByWorker(23)),
        IterableWrapper(OwnOrder()),
        sharded(group=SHARDING_PRIORITIES.DISTRIBUTED),
    ],
    ids=["splits itself", "shuffles itself", "is split among ranks alone"],
)
def test_a_graph_that_is_not_split_among_workers_gives_each_item_once(graph):
    with pytest.warns(UserWarning, match="no sharding_filter that splits it among workers, so one worker"):
        assert sorted(epochs(graph, 1, 2)[0]) == ALL


def test_a_split_that_the_init_function_makes_loses_nothing():
    def split(datapipe, info):
        return datapipe.filter(lambda n: n % info.num_workers == info.worker_id)

    service = sp.MultiProcessingReadingService(2, worker_init_fn=split)
    with sp.DataLoader2(IterableWrapper(ALL), None, service) as running, pytest.warns(match="one worker"):
        assert list(running) == ALL


@UNWARNED
def test_a_datapipe_that_is_not_replicable_runs_once_after_the_workers():
    graph = Sums(sharded(6).map(lambda n: (n, os.getpid()))).map(lambda pair: (*pair, os.getpid()))
    graph.lock = threading.Lock()  # so that no deep copy can be made
    before = set(psutil.Process().children())
    with loader(graph, 2) as running:
        for _ in range(2):
            sums, heads, tails = zip(*running, strict=True)
            assert sums == (0, 1, 3, 6, 10, 15)
            assert len(set(heads) - {os.getpid()}) == 2
            assert set(tails) == {os.getpid()}
    assert set(psutil.Process().children()) <= before
    assert {head for _, head, _ in graph} == {os.getpid()}  # the caller's graph is as it was


@pytest.mark.parametrize("split_first", [True, False])
@pytest.mark.filterwarnings("ignore:.*one worker")
def test_a_graph_with_such_a_datapipe_is_split_among_ranks_and_resumes(split_first):
    source = IterableWrapper(ALL).shuffle()
    graph = (
        Once(source.sharding_filter()).shuffle() if split_first else Once(source).shuffle().sharding_filter()
    )
    found = []
    for rank in range(2):
        with ranked(graph, rank, 2, workers=2) as first, ranked(graph, rank, 2, workers=2) as second:
            found += islice(first, 5)
            second.load_state_dict(first.state_dict())
            found += second
    assert found != sorted(found) == ALL


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (Once(range(4)).sharding_filter(), [0, 1, 2, 3]),
        (Once(sharded(3)).zip(sharded(3).map(str)), [(0, "0"), (1, "1"), (2, "2")]),
    ],
    ids=["the source", "one of two branches"],
)
def test_without_a_single_branch_for_workers_the_graph_runs_in_process(graph, expected):
    with pytest.warns(UserWarning, match="Once is not replicable"):
        assert epochs(graph, 1, 2) == [expected]


def test_a_branch_that_is_not_split_is_refused():
    graph = sharded(2).concat(IterableWrapper([9]))
    with pytest.raises(sp.GraphError, match="every worker would read all of it"):
        epochs(graph, 1, 2)
    with pytest.raises(sp.GraphError, match="every rank would read all of it"):
        list(ranked(graph, 1, 2))
    assert list(ranked(sharded(2, SHARDING_PRIORITIES.MULTIPROCESSING), 1, 2)) == [0, 1]  # it says so


@UNWARNED
def test_a_webdataset_is_not_split_among_ranks_twice(numbered, monkeypatch):
    source = web_dataset(numbered, nodesplitter=webdataset.split_by_node)
    with pytest.raises(sp.GraphError, match="split_by_node"):
        list(ranked(source.sharding_filter(), 0, 2))
    cured, found = source.sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING).map(number), []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        found += ranked(cured, rank, 2, workers=2)
    assert sorted(found) == ALL


class ShardsWithoutGroups(IterDataPipe):
    count, index = 1, 0

    def apply_sharding(self, count, index):
        self.count, self.index = count, index

    def __iter__(self):
        yield from ALL[self.index :: self.count]


def test_a_datapipe_that_knows_no_sharding_groups_is_split_among_ranks_and_workers():
    loaders = [ranked(ShardsWithoutGroups(), rank, 2, workers=2) for rank in range(2)]
    assert [sorted(n for running in loaders for n in running) for _ in range(2)] == [ALL, ALL]


def test_asking_for_the_length_during_a_pass_leaves_the_rank_its_share():
    """Padding needs a process group, so the length is asked of a second loader on the same graph."""
    graph = sharded()
    graph.lock = threading.Lock()  # so that the loaders cannot make copies of their own
    items = iter(ranked(graph, 0, 2))
    first = next(items)
    assert len(ranked(graph, 1, 2, uneven="pad")) == 12
    assert [first, *items] == ALL[::2]


@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0)])
def test_a_graph_that_draws_from_global_generators_resumes_with_or_without_a_worker(before, after):
    graph = IterableWrapper(OwnOrder()).sharding_filter().map(lambda n: (n, random.random()))
    with loader(graph, before) as first, loader(graph, after) as second:
        items = iter(first)
        list(islice(items, 5))
        second.load_state_dict(first.state_dict())
        assert list(second) == list(items)
