"""Our loader with torchdata 0.9's surface, on pipes and on torch's datapipes."""

import copy
import json
import multiprocessing
import os
import pickle
from itertools import islice

import pytest
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper, Mapper, Shuffler
from torch.utils.data.datapipes.map import SequenceWrapper

import shardpipes as sp
from datapipes import numbers, ordinary, without_pids
from shardpipes import dataloader2 as dl2
from support import epochs, loader, ranked

PIPE = sp.from_iterable(range(23)).detshuffle().sharding_filter()
ALL = list(range(23))


@pytest.mark.parametrize(("workers", "context"), [(0, None), (3, "fork"), (2, "spawn")])
def test_a_datapipe_is_every_item_once_on_workers_and_repeats(workers, context):
    first, second = epochs(ordinary(), 2, workers, context, seed=4)
    assert sorted(numbers(first)) == sorted(numbers(second)) == ALL
    assert numbers(first) != numbers(second)
    pids = {pid for _, _, pid in first + second}
    assert (len(pids), os.getpid() in pids) == (max(workers, 1), not workers)
    assert without_pids(epochs(ordinary(), 1, workers, seed=4)[0]) == without_pids(first)
    assert len({draw for _, draw, _ in first + second}) == 46


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datapipe_is_split_among_ranks(workers):
    loaders = [ranked(ordinary(), rank, 3, workers) for rank in range(3)]
    assert sorted(n for running in loaders for n in numbers(running)) == ALL
    assert [len(running) for running in loaders] == [8, 8, 7]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datapipe_resumes_on_as_many_workers(workers):
    graph = ordinary(7).map(lambda item: item[:2])
    sp.testing.assert_resumable(graph, reading_service=sp.MultiProcessingReadingService(workers))
    with loader(graph, workers) as running:
        next(iter(running))
        resumed = sp.DataLoader2.from_state(running.state_dict(), sp.MultiProcessingReadingService(3), graph)
    with pytest.raises(sp.StateError, match="numbers of ranks and workers"):
        list(resumed)


def test_a_datapipe_with_no_sharding_filter_is_not_duplicated():
    with pytest.warns(UserWarning, match="no sharding_filter"):
        assert sorted(epochs(IterableWrapper(range(23)).shuffle(), 1, 3)[0]) == ALL
    assert list(sp.DataLoader2(SequenceWrapper("abc"))) == ["a", "b", "c"]
    with pytest.raises(sp.GraphError, match="MultiProcessingReadingService"):
        list(sp.DataLoader2(ordinary(), reading_service=sp.ThreadedReadingService(1)))


@pytest.mark.parametrize("graph", [PIPE, ordinary().map(lambda item: item[0])], ids=["pipe", "datapipe"])
def test_limit_and_resume(graph):
    [expected] = epochs(graph, 1, 2)
    with loader(graph, 2) as running:
        items = iter(running)
        items.limit(5)
        assert (list(items), list(items), running.state_dict()["step"]) == (expected[:5], [], 5)
        items.resume()
        assert list(items) == expected[5:10]
        items.limit(None)
        items.resume()
        assert list(items) == expected[10:]


def test_from_state_needs_the_graph():
    running = sp.DataLoader2(PIPE, seed=2)
    first = list(islice(running, 4))
    state = running.state_dict()
    assert first + list(sp.DataLoader2.from_state(state, None, PIPE)) == epochs(PIPE, seed=2)[0]
    with pytest.raises(sp.StateError, match="holds no graph"):
        sp.DataLoader2.from_state(state, sp.InProcessReadingService())


def test_the_shuffle_adapter_leaves_the_callers_graph_alone():
    for graph in (PIPE, IterableWrapper(range(23)).shuffle()):
        assert list(sp.DataLoader2(graph, dl2.Shuffle(False))) == ALL
        assert list(sp.DataLoader2(graph)) != ALL
        assert list(sp.DataLoader2(graph, [dl2.Shuffle(None), dl2.Shuffle()])) == list(sp.DataLoader2(graph))


@pytest.mark.parametrize("workers", [0, 2])
def test_worker_functions_on_a_pipe(workers):
    local, everyone = {"passes": 0}, multiprocessing.Barrier(max(workers, 1))

    def init(pipe, info):
        local["id"] = info.worker_id, info.num_workers
        return pipe

    def reset(pipe, info, seeds):
        everyone.wait()  # or one worker might take all of a pass's tasks
        local.update(
            passes=local["passes"] + 1, shared=seeds.generate_shared_seed(), own=seeds.generate_seed()
        )
        return pipe

    service = sp.MultiProcessingReadingService(workers, None, 10, 10, init, reset)
    several_tasks = sp.from_iterable(range(5000))
    with sp.DataLoader2(several_tasks.map(lambda _: tuple(sorted(local.items()))), None, service) as running:
        passes = [[dict(seen) for seen in set(running)] for _ in range(2)]
    count = max(workers, 1)
    for number, seen in enumerate(passes, 1):
        assert sorted((one["id"], one["passes"]) for one in seen) == [
            ((n, count), number) for n in range(count)
        ]
        assert (len({one["shared"] for one in seen}), len({one["own"] for one in seen})) == (1, count)
    assert passes[0][0]["shared"] != passes[1][0]["shared"]
    changing = sp.MultiProcessingReadingService(workers, worker_init_fn=lambda pipe, info: pipe.header(1))
    with pytest.raises(sp.GraphError, match="returned another pipe"):
        list(sp.DataLoader2(PIPE.map(abs), None, changing))


def test_worker_functions_may_change_a_datapipe():
    service = sp.MultiProcessingReadingService(
        2,
        worker_init_fn=lambda datapipe, info: datapipe.map(lambda n: (info.worker_id, n)),
        worker_reset_fn=lambda datapipe, info, seeds: datapipe.filter(lambda pair: pair[1] < 3),
    )
    with sp.DataLoader2(IterableWrapper(range(9)).sharding_filter(), None, service) as running:
        assert list(running) == list(running) == [(0, 0), (1, 1), (0, 2)]


class Counting(IterDataPipe):
    def __init__(self, source, service):
        self.source, self.service = source, service

    def __iter__(self):
        for item in islice(self.source, self.service.given, None):
            self.service.given += 1
            yield item
        self.service.given = 0


class ThirdParty:
    """Written for torchdata: it treats its graph as a datapipe, and keeps the position itself."""

    given = 0

    def __init__(self):
        self.events = []

    def initialize(self, datapipe):
        assert isinstance(datapipe, IterDataPipe)
        return Counting(datapipe, self)

    def checkpoint(self):
        return b"%d" % self.given

    def restore(self, datapipe, serialized_state):
        self.given = int(serialized_state)
        return self.initialize(datapipe)

    def initialize_iteration(self, seed_generator, iter_reset_fn=None):
        pass

    def finalize_iteration(self):
        pass

    def finalize(self):
        pass

    def _limit(self, count):
        self.events.append(count)

    def _pause(self):
        self.events.append("pause")

    def _resume(self):
        self.events.append("resume")


@pytest.mark.parametrize("graph", [PIPE, IterableWrapper(range(23)).shuffle()], ids=["pipe", "datapipe"])
def test_a_third_partys_service_with_its_own_checkpoints(graph):
    service, expected = ThirdParty(), epochs(graph, 3, seed=1)
    running = sp.DataLoader2(graph, None, service, seed=1)
    assert list(running) == expected[0]
    items = iter(running)
    first = [next(items)]
    items.limit(3)
    first += items
    items.resume()
    assert service.events == [3, "pause", "resume"]
    resumed = sp.DataLoader2.from_state(json.loads(json.dumps(running.state_dict())), ThirdParty(), graph)
    assert [first + list(resumed), list(resumed)] == expected[1:]


def test_graph_helpers_on_datapipes():
    source = IterableWrapper(range(4))
    mapped = source.map(str)
    output = mapped.zip(source.shuffle())
    graph = dl2.traverse_dps(output)
    [shuffler] = dl2.find_dps(graph, Shuffler)
    assert dl2.list_dps(graph) == [output, mapped, shuffler, source]
    assert dl2.list_dps(graph, mapped) == [output, shuffler]
    graph = dl2.remove_dp(dl2.replace_dp(graph, source, IterableWrapper("xy")), shuffler)
    graph = dl2.replace_dp(graph, mapped, Mapper(IterableWrapper("ab"), str.upper))
    assert list(dl2.list_dps(graph)[0]) == [("A", "x"), ("B", "y")]
    with pytest.raises(sp.GraphError, match="has 2"):
        dl2.remove_dp(graph, output)


def test_graph_helpers_on_pipes():
    graph = dl2.traverse_dps(PIPE.with_epoch(3).map(str))
    assert len(dl2.list_dps(graph)) == 5
    graph = dl2.remove_dp(graph, *dl2.find_dps(graph, "detshuffle"))
    graph = dl2.replace_dp(graph, dl2.list_dps(graph)[-1], sp.from_iterable([7, 8]))
    assert list(dl2.list_dps(graph)[0]) == ["7", "8", "7"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_loader_can_be_sent_to_another_process(clone):
    pipe = PIPE.map(lambda n: -n)
    with loader(pipe, 1, seed=3) as running:
        list(running)
        assert list(clone(running)) == list(running) == epochs(pipe, seed=3)[1]


def test_the_arguments_of_torchs_loader_say_what_to_use():
    with pytest.raises(TypeError, match="MultiProcessingReadingService"):
        sp.DataLoader2(PIPE, num_workers=2)
    with pytest.raises(TypeError, match="no argument 'sead'"):
        sp.DataLoader2(PIPE, sead=2)


def test_a_copy_of_a_service_that_another_loader_has_started_is_not_started():
    service = sp.InProcessReadingService()
    service.initialize(sp.from_iterable(range(3)))
    assert json.loads(service.checkpoint())["step"] == 0
    assert pickle.loads(pickle.dumps(service)).checkpoint() == b""
