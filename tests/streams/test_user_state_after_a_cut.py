"""A user's object begins its next pass from where the stream had got, however much further it was read.

Workers read ahead, padding reads again, and ranks that drop items stop early. None of that
may show in what the object keeps from one pass to the next.
"""

import json
from itertools import islice

import pytest
from torch.utils.data import DistributedSampler
from torchdata import nodes

import shardpipes as sp
from support import ranked

pytestmark = pytest.mark.filterwarnings("error", "ignore:More than 2% of this rank's steps")

SERVICES = {
    "in process": sp.InProcessReadingService(),
    "threads": sp.ThreadedReadingService(2),
    "processes": sp.MultiProcessingReadingService(1),
}


class Source:
    """Each pass starts from the beginning. The hundreds of an item show the counter when its pass began."""

    counter = position = start = 0

    def __init__(self, counts):
        self.counts = counts

    def __len__(self):
        return 7

    def __iter__(self):
        self.position, self.start = self.start, 0
        if self.position == 0:
            self.base = 100 * self.counter
            self.counter += self.counts == "starts"
        while self.position < len(self):
            self.position += 1
            self.counter += self.counts == "items"
            yield self.base + self.position
        self.counter += self.counts == "ends"

    def state_dict(self):
        return self.counter, self.position, getattr(self, "base", 0)

    def load_state_dict(self, state):
        self.counter, self.position, self.base = state
        self.start = self.position


def source(counts):
    return sp.from_iterable(Source(counts))


def passes(running, steps=None, first=0):
    """The items of the epochs up to the third, and the state after each."""
    items, states = [], []
    with running:
        for epoch in range(first, 3):
            running.set_epoch(epoch)
            items.append(list(islice(running, steps)))
            states.append(json.loads(json.dumps(running.state_dict())))
    return items, states


def check(new_loader, expected, steps=None):
    items, states = passes(new_loader(), steps)
    assert items == expected
    again = new_loader()
    again.load_state_dict(states[0])
    assert passes(again, steps, first=1)[0] == expected[1:]


CUTS = {
    "header": (lambda: source("items").map(abs).header(2), [[1, 2], [201, 202], [401, 402]]),
    "with_epoch": (lambda: source("starts").cycle().map(abs).with_epoch(2), [[1, 2], [101, 102], [201, 202]]),
    "an end that is not reached": (lambda: source("ends").map(abs).header(2), [[1, 2]] * 3),
    "a chunk": (lambda: source("items").map_batches(list, 4).header(2), [[1, 2], [201, 202], [401, 402]]),
    "laps": (
        lambda: source("items").map(abs).header(2).cycle(2),
        [[1, 2, 201, 202], [401, 402, 601, 602], [801, 802, 1001, 1002]],
    ),
    "one object twice": (
        lambda: (part := source("items").map(abs).header(2)).concat(part),
        [[1, 2, 201, 202], [401, 402, 601, 602], [801, 802, 1001, 1002]],
    ),
}


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("cut", CUTS)
def test_a_stage_that_stops_early_leaves_the_object_where_it_stopped(cut, service):
    new_pipe, expected = CUTS[cut]
    check(lambda: sp.DataLoader2(new_pipe(), reading_service=SERVICES[service]), expected)


@pytest.mark.parametrize("service", SERVICES)
def test_a_trainer_that_stops_after_the_last_item_ends_the_pass(service):
    expected = [[base + n for n in range(1, 8)] for base in (0, 100, 200)]
    check(lambda: sp.DataLoader2(source("ends").map(abs), reading_service=SERVICES[service]), expected, 7)


class KeepsALoadedState(Source):
    """Like a dataset of Hugging Face's, it begins every later pass at a state that has been loaded."""

    def __iter__(self):
        start = self.start
        for item in super().__iter__():
            self.start = start
            yield item


@pytest.mark.parametrize("service", SERVICES)
def test_an_object_that_keeps_nothing_between_passes_is_not_given_a_state(service):
    pipe = sp.from_iterable(KeepsALoadedState("nothing")).map(abs).header(2)
    assert passes(sp.DataLoader2(pipe, reading_service=SERVICES[service]))[0] == [[1, 2]] * 3


@pytest.mark.parametrize("workers", [0, 1])
def test_padding_gives_no_state_to_such_an_object_either(workers):
    pipe = sp.from_iterable(KeepsALoadedState("nothing")).sharding_filter()
    assert passes(ranked(pipe, 1, 2, workers, "pad"))[0] == [[2, 4, 6, 2]] * 3


@pytest.mark.parametrize("count", [1, 2])
def test_a_torchdata_node_goes_through_its_epochs_as_it_does_with_no_workers(count):
    def items(service):
        node = nodes.SamplerWrapper(DistributedSampler(range(9), 1, 0))
        pipe = sp.from_iterable(node).map(abs).header(count)
        return passes(sp.DataLoader2(pipe, reading_service=service))[0]

    expected = items(None)
    assert expected[0] != expected[1]
    assert items(SERVICES["threads"]) == expected


def test_an_object_that_hides_its_counter_begins_a_whole_pass():
    class HidesItsCounter(Source):
        def state_dict(self):
            return self.position

        def load_state_dict(self, state):
            self.start, self.base = state, 100 * self.counter

    pipe = sp.from_iterable(HidesItsCounter("starts")).map(lambda item: item % 100).header(2)
    assert passes(sp.DataLoader2(pipe, reading_service=SERVICES["threads"]))[0] == [[1, 2]] * 3


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("exhausts", [True, False])
@pytest.mark.parametrize("counts", ["starts", "ends"])
@pytest.mark.parametrize(("uneven", "steps"), [("pad", 4), ("drop", 3)])
@pytest.mark.parametrize("rank", [0, 1])
def test_all_ranks_are_in_the_same_pass_after_padding_or_dropping(
    rank, uneven, steps, counts, exhausts, workers
):
    def new_loader():
        return ranked(source(counts).sharding_filter(), rank, 2, workers, uneven, mark_padding=True)

    def own_items(items):
        return [[item for item, is_padding in epoch if not is_padding] for epoch in items]

    expected = [[base + n for n in range(1 + rank, 8, 2)][:steps] for base in (0, 100, 200)]
    items, states = passes(new_loader(), None if exhausts else steps)
    assert own_items(items) == expected
    again = new_loader()
    again.load_state_dict(states[0])
    assert passes(again, None if exhausts else steps, first=1)[0] == items[1:]


@pytest.mark.parametrize(
    "make", [lambda: Source("starts"), lambda: Source("ends"), lambda: KeepsALoadedState("nothing")]
)
def test_a_rank_that_pads_resumes_at_every_step(make):
    def steps_from(state):
        with ranked(sp.from_iterable(make()).sharding_filter(), 3, 4, uneven="pad") as running:
            if state is not None:
                running.load_state_dict(state)
            for epoch in range(running.epoch, 3):
                running.set_epoch(epoch)
                yield from ((item, running.state_dict()) for item in running)

    whole = list(steps_from(None))
    assert len(whole) == 6
    for given, (_, state) in enumerate(whole, 1):
        assert [item for item, _ in steps_from(state)] == [item for item, _ in whole[given:]]
