"""Stages that a reading service adds count like the graph's own."""

from itertools import islice

import pytest

import shardpipes as sp

NUMBERS = sp.from_iterable(range(9)).sharding_filter()


class Adding(sp.ReadingServiceInterface):
    def __init__(self, add):
        self.add = add

    def initialize(self, datapipe):
        return self.add(datapipe)


def through(pipe, *services, **options):
    return sp.DataLoader2(pipe, reading_service=sp.SequentialReadingService(*services), **options)


def on_rank(rank, world_size=2, **options):
    return sp.DistributedReadingService(rank=rank, world_size=world_size, **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_even_out_the_steps_of_the_changed_graph(workers):
    twice = Adding(lambda pipe: pipe.cycle(2))
    with through(
        NUMBERS, on_rank(1), sp.MultiProcessingReadingService(workers), twice, mark_padding=True
    ) as loader:
        assert len(loader) == 10
        assert list(loader) == [(n, False) for n in [1, 3, 5, 7] * 2] + [(1, True), (3, True)]


def test_a_change_that_hides_the_length_is_refused_where_the_length_is_needed():
    loader = through(NUMBERS, on_rank(0), Adding(lambda pipe: pipe.flatmap(lambda n: [n, n])))
    with pytest.raises(sp.GraphError, match="only if the length is known"):
        list(loader)


def test_items_that_a_torchdata_service_adds_are_not_cut_off():
    class Doubling:
        def initialize(self, datapipe):
            return datapipe.map(lambda n: [n, n]).unbatch()

        def initialize_iteration(self, *arguments):
            pass

        finalize = finalize_iteration = initialize_iteration

    with pytest.raises(sp.GraphError, match="more than the 5 items"):
        list(through(NUMBERS, on_rank(0), Doubling()))


@pytest.mark.parametrize("service", [sp.MultiProcessingReadingService(1), sp.ThreadedReadingService(1)])
def test_a_stage_after_the_workers_draws_what_it_would_in_the_graph(service):
    def noisy(pipe):
        return pipe.map(lambda value, rng: [value, rng.random()])

    with through(noisy(NUMBERS), service, Adding(noisy)) as loader:
        assert list(loader) == list(noisy(noisy(NUMBERS)))


def test_an_error_after_the_workers_names_its_sample():
    with (
        through(
            NUMBERS, sp.MultiProcessingReadingService(1), Adding(lambda pipe: pipe.map(lambda n: 1 / (n - 4)))
        ) as loader,
        pytest.raises(sp.SampleError) as caught,
    ):
        list(loader)
    assert caught.value.key == "4"


def test_a_state_needs_a_service_that_adds_the_same_stages():
    shuffling = Adding(lambda pipe: pipe.detshuffle(4))
    first = through(NUMBERS, shuffling)
    seen = list(islice(first, 3))
    with through(NUMBERS, shuffling, sp.MultiProcessingReadingService(1)) as same:
        same.load_state_dict(first.state_dict())
        assert seen + list(same) == list(NUMBERS.detshuffle(4))
    other = sp.DataLoader2(NUMBERS)
    other.load_state_dict(first.state_dict())
    with pytest.raises(sp.StateError, match="changes the graph in another way"):
        list(other)


def test_a_batch_after_the_workers_cannot_change_its_number_of_ranks():
    services = sp.ThreadedReadingService(1), Adding(lambda pipe: pipe.batch(2))
    first, second = through(NUMBERS, *services), through(NUMBERS, on_rank(0, uneven="allow"), *services)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(sp.StateError, match="stage batch: .*ahead of the one with the workers"):
        list(second)
