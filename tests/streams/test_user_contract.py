"""An object's state says what it gives next, and the loader leaves it at the last item that it handed out."""

import json
from itertools import islice

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DistributedSampler
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from support import ranked

SERVICES = {
    "in process": None,
    "threads": sp.ThreadedReadingService(2),
    "processes": sp.MultiProcessingReadingService(1),
}


class GoesOn:
    """Each pass starts where the last one has stopped."""

    position = 0

    def __iter__(self):
        while self.position < 5000:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return self.position

    def load_state_dict(self, state):
        self.position = state


class StartsAfresh(GoesOn):
    """Only the pass after a load starts in the middle."""

    start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        yield from super().__iter__()

    def load_state_dict(self, state):
        self.position = self.start = state


class KeepsALoad(StartsAfresh):
    def __iter__(self):
        self.position = self.start
        yield from GoesOn.__iter__(self)


class CountsLate(StartsAfresh):
    def state_dict(self):
        return max(self.position - 1, 0)


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize(
    ("kind", "starts"),
    [(GoesOn, [0, 5, 10]), (StartsAfresh, [0, 0, 0]), (KeepsALoad, [0, 0, 0]), (CountsLate, [0, 0, 0])],
)
def test_reading_ahead_does_not_show_after_a_break(kind, starts, service):
    def new_loader():
        pipe = sp.from_iterable(kind()).map_batches(list, 8)
        return sp.DataLoader2(pipe, reading_service=SERVICES[service])

    expected = [list(range(start, start + 5)) for start in starts]
    with new_loader() as loader:
        assert list(islice(loader, 5)) == expected[0]
        state = json.loads(json.dumps(loader.state_dict()))
        assert [list(islice(loader, 5)) for _ in range(2)] == expected[1:]
    with new_loader() as loader:
        loader.load_state_dict(state)
        loader.set_epoch(1)
        assert [list(islice(loader, 5)) for _ in range(2)] == expected[1:]


@pytest.mark.parametrize("service", SERVICES)
def test_the_next_loader_goes_on_from_the_last_item_that_was_handed_out(service):
    source = GoesOn()
    with sp.DataLoader2(sp.from_iterable(source).map(abs), reading_service=SERVICES[service]) as loader:
        assert list(islice(loader, 5)) == list(range(5))
    assert source.position == (0 if service == "processes" else 5)
    assert list(islice(sp.DataLoader2(sp.from_iterable(source)), 2)) == [5, 6]


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize(
    "make", [GoesOn, StartsAfresh, lambda: nodes.SamplerWrapper(DistributedSampler(range(9), 1, 0))]
)
def test_a_look_at_the_first_item_uses_up_nothing(make, service):
    pipe, expected = sp.from_iterable(make()).map(abs), list(islice(sp.from_iterable(make()), 4))
    assert pipe.peek() == expected[:1]
    with sp.DataLoader2(pipe, reading_service=SERVICES[service]) as loader:
        assert next(iter(loader)) == expected[0]
        assert list(islice(loader, 4)) == expected


class SomeInEachPass(GoesOn):
    def __iter__(self):
        return islice(super().__iter__(), 4)


@pytest.mark.parametrize("service", SERVICES)
def test_an_object_that_gives_some_items_in_each_pass_resumes_between_epochs(service):
    def new():
        return sp.DataLoader2(sp.from_iterable(SomeInEachPass()), reading_service=SERVICES[service])

    with new() as first, new() as second:
        given = [*first, *first]
        second.load_state_dict(first.state_dict())
        second.set_epoch(2)
        assert [*given, *second, *second] == list(range(16))


class CountsPasses(GoesOn):
    def __iter__(self):
        yield from [self.position] * 2
        self.position += 1


@pytest.mark.parametrize("service", SERVICES)
def test_a_pass_ends_for_a_trainer_that_stops_at_its_declared_length(service):
    pipe = sp.from_iterable(CountsPasses()).with_length(2)
    with sp.DataLoader2(pipe, reading_service=SERVICES[service]) as loader:
        assert [list(islice(loader, 2)) for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]


def test_ranks_that_break_at_one_step_go_on_from_one_place():
    loaders = [ranked(sp.from_iterable(GoesOn()).sharding_filter(), rank, 3) for rank in range(3)]
    given = [n for _ in range(3) for loader in loaders for n in islice(loader, 4)]
    assert sorted(given) == list(range(36))


def test_an_object_that_goes_on_and_cannot_be_taken_back_is_an_error():
    class IgnoresLoads(GoesOn):
        def load_state_dict(self, state):
            pass

    loader = sp.DataLoader2(sp.from_iterable(IgnoresLoads()).map_batches(list, 8))
    assert list(islice(loader, 3)) == [0, 1, 2]
    with pytest.raises(sp.StateError, match="must say what it gives next"):
        next(iter(loader))


def stream(first=0):
    return datasets.Dataset.from_dict({"n": range(first, first + 12)}).to_iterable_dataset(num_shards=3)


class Wrapper:
    def __init__(self, inner):
        self.inner, self.state_dict, self.load_state_dict = inner, inner.state_dict, inner.load_state_dict

    def __iter__(self):
        return iter(self.inner)


OTHER_LIBRARIES = {
    "a stream": stream,
    "a shuffled stream": lambda: stream().shuffle(seed=0, buffer_size=4),
    "mapped in batches": lambda: stream().map(lambda rows: rows, batched=True, batch_size=5),
    "interleaved": lambda: datasets.interleave_datasets([stream(), stream(50)], [0.5, 0.5], seed=1),
    "within a class": lambda: Wrapper(stream().shuffle(seed=0, buffer_size=4)),
    "a stateful loader": lambda: StatefulDataLoader([{"n": n} for n in range(7)], batch_size=None),
}


@pytest.mark.filterwarnings("error:stage")
@pytest.mark.parametrize("name", OTHER_LIBRARIES)
def test_other_libraries_objects_resume_at_every_step(name):
    def steps_from(state):
        loader = sp.DataLoader2(sp.from_iterable(OTHER_LIBRARIES[name]()))
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return [(row["n"], loader.state_dict()) for _ in range(loader.epoch, 3) for row in loader]

    whole = steps_from(None)
    for given, (_, state) in enumerate(whole[: 2 * len(whole) // 3], 1):
        assert [n for n, _ in steps_from(state)] == [n for n, _ in whole[given:]], f"after {given} items"


@pytest.mark.parametrize("service", SERVICES)
def test_a_stream_is_told_the_epoch(service):
    pipe, own = sp.from_iterable(stream().shuffle(seed=0)), stream().shuffle(seed=0)
    with sp.DataLoader2(pipe, reading_service=SERVICES[service]) as loader:
        found = [list(loader) for _ in range(3)]
    assert found == [own.set_epoch(epoch) or list(own) for epoch in range(3)]
    assert found[0] != found[1]


def test_workers_do_not_share_the_epoch_of_a_stream():
    stream = datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(4).shuffle(1, buffer_size=8)
    pipe = sp.from_iterable(stream).map(lambda row: row["n"])
    loader = torch.utils.data.DataLoader(pipe, None, num_workers=3, persistent_workers=True)
    found = [list(loader) for _ in range(4)]
    assert stream.epoch == 0
    in_process = sp.DataLoader2(pipe)
    assert found == [list(in_process) for _ in range(4)]


def test_a_bare_pipe_leaves_the_epoch_that_the_program_has_set():
    own = stream().shuffle(seed=0)
    own.set_epoch(5)
    assert list(sp.from_iterable(own)) == list(own) != list(stream().shuffle(seed=0))


def test_a_stream_that_has_been_split_is_not_split_again():
    def part(rank):
        return sp.from_iterable(split_dataset_by_node(stream(), rank, 2))

    assert sorted(row["n"] for rank in range(2) for row in ranked(part(rank), rank, 2)) == list(range(12))
    with pytest.raises(sp.GraphError, match="split_dataset_by_node"):
        list(ranked(part(0).sharding_filter(), 0, 2))


def test_a_dataset_that_can_be_iterated_too_is_read_by_index():
    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            return read.append(index) or {"n": index}

        def __iter__(self):
            return map(self.__getitem__, range(1000))

    read = []
    table = datasets.Dataset.from_dict({"n": range(1000)})
    for dataset in Numbers(), table.with_transform(lambda rows: read.extend(rows["n"]) or rows):
        read.clear()
        given = list(islice(ranked(sp.from_iterable(dataset).detshuffle().sharding_filter(), 0, 8), 10))
        assert read == [row["n"] for row in given]


@pytest.mark.parametrize("kind", [list, lambda paths: Wrapper(StatefulDataLoader(paths, batch_size=None))])
def test_paths_in_folders_of_another_order_are_noticed_and_moved_ones_are_not(kind):
    def new_loader(top, *classes):
        paths = [f"{top}/{name}/{n}.jpg" for name in classes for n in range(4)]
        return sp.DataLoader2(sp.from_iterable(kind(paths)))

    def rest_of(other):
        other.load_state_dict(first.state_dict())
        return list(other)

    list(islice(first := new_loader("here", "cat", "dog"), 4))
    assert rest_of(new_loader("/over/there", "cat", "dog"))[0] == "/over/there/dog/0.jpg"
    with pytest.raises(sp.StateError):
        rest_of(new_loader("here", "dog", "cat"))
