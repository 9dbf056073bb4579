"""`loader.skip` passes over batches, and decodes none of them where the graph allows."""

import json
from itertools import islice

import pytest

import shardpipes as sp
from support import loader, number, ranked, samples

SERVICES = {
    "no workers": sp.InProcessReadingService,
    "threads": lambda: sp.ThreadedReadingService(2),
    "processes": lambda: sp.MultiProcessingReadingService(2),
}


def batches(urls, decode=number):
    shards = sp.list_shards(urls).detshuffle().sharding_filter()
    return shards.load_tar().group_by_key().detshuffle(6).map(decode).batch(2)


def refusing(numbers):
    def decode(sample):
        assert number(sample) not in numbers
        return number(sample)

    return decode


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("before", [0, 1, 4])
def test_skipped_batches_are_not_decoded(numbered, service, before):
    whole = list(batches(numbered))
    pipe = batches(numbered, refusing(sum(whole[before : before + 3], [])))
    with sp.DataLoader2(pipe, reading_service=SERVICES[service]()) as running:
        first = list(islice(iterator := iter(running), before))
        running.skip(1)
        running.skip(2)
        assert running.state_dict()["step"] == before + 3
        assert first + list(iterator) == whole[:before] + whole[before + 3 :]
        assert (running.state_dict()["step"], running.epoch) == (len(whole), 1)


def test_a_skip_after_a_load_survives_set_epoch_and_another_load(numbered):
    running = loader(batches(numbered))
    running.set_epoch(2)
    whole = list(running)
    running.set_epoch(2)
    next(iter(running))
    running.load_state_dict(running.state_dict())
    running.skip(4)
    state = json.loads(json.dumps(running.state_dict()))
    running.set_epoch(2)
    assert list(running) == whole[5:]
    assert list(sp.DataLoader2.from_state(state, None, batches(numbered))) == whole[5:]


def test_a_skip_ends_with_its_epoch(numbered):
    running, plain = loader(batches(numbered)), loader(batches(numbered))
    running.skip(1000)
    assert list(plain) != list(running) == []
    assert list(running) == list(plain)


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_a_skip_gets_past_a_batch_that_has_raised(numbered, bad):
    whole = list(batches(numbered))
    running = loader(batches(numbered, refusing(whole[bad])), 1)
    with pytest.raises(sp.SampleError):
        list(running)
    running.skip(1)
    assert list(running) == whole[bad + 1 :]


def test_after_a_break_a_skip_is_for_the_next_epoch(numbered):
    running, plain = loader(batches(numbered)), loader(batches(numbered))
    list(islice(running, 3)), list(plain)
    running.skip(2)
    assert list(running) == list(plain)[2:]


def test_indexed_remote_samples_that_are_skipped_are_not_downloaded(web, bulky_indexed):
    web.folder = bulky_indexed
    running = loader(samples(f"{web.url}/s-{{0..2}}.tar").map(number).batch(10))
    running.skip(36)
    assert sum(running, []) == list(range(360, 400))
    assert running.stats()["bytes_downloaded"] < 45 * 32_000


def test_where_the_graph_must_decode_it_is_not_started_again(numbered):
    seen = []
    running = loader(
        samples(numbered).map(number).compose(lambda items: (seen.append(n) or n for n in items))
    )
    given = [n for n in running if n != 3 or running.skip(5) is None]
    assert (given, seen) == ([0, 1, 2, 3, *range(9, 23)], list(range(23)))


def test_ranks_skip_their_own_batches_and_padding_and_may_then_be_resized(bulky_indexed):
    pipe = batches(bulky_indexed)
    whole, states = [list(ranked(pipe, rank, 3, uneven="pad")) for rank in range(3)], []
    for rank in range(3):
        running = ranked(pipe, rank, 3, uneven="pad")
        running.skip(60)
        states.append(running.state_dict())
        assert list(running) == whole[rank][60:]
    rest = []
    for rank in range(2):
        running = ranked(batches(bulky_indexed, refusing(sum(whole[0][:60], []))), rank, 2)
        running.load_state_dict(states)
        rest += sum(running, [])
    assert sorted(rest) == sorted(n for own in whole for batch in own[60:] for n in batch)


@pytest.mark.parametrize("count", [-1, 1.5, "2"])
def test_the_count_is_checked(count):
    with pytest.raises(sp.GraphError, match="stage skip: n must be a whole number"):
        loader(sp.from_iterable([])).skip(count)
