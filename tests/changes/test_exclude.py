"""`exclude`, on its own and when it changes on resume."""

import os
from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from changes.runs import batches, flat, run, shuffled
from support import bulky_members, epochs, loader, number, numbered_shards, ranked, samples, write_tar

SIZES = [14, 9, 17, 6]
EVERY = range(sum(SIZES))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered_shards(tmp_path_factory.mktemp("data"), SIZES)


def keys(numbers):
    return [f"{n:05d}" for n in numbers]


def refusing(numbers):
    """Return a function that gives a sample's number, and must not be given any of these."""

    def read(sample):
        assert number(sample) not in numbers
        return number(sample)

    return read


GRAPHS = {
    "at the end": lambda data, read, keys: shuffled(data).map(read).batch(3).exclude(keys),
    "ahead of a shuffle": lambda data, read, keys: (
        samples(data).exclude(keys).sharding_filter().detshuffle(9).map(read).batch(3)
    ),
    "after a filter": lambda data, read, keys: (
        shuffled(data).filter(lambda s: number(s) % 5).detshuffle(7).map(read).batch(3).exclude(keys)
    ),
    "read ahead of a shuffle": lambda data, read, keys: (
        shuffled(data).map(read).detshuffle(9).batch(3).exclude(keys)
    ),
    "in lists": lambda data, read, keys: (
        shuffled(data).map_batches(lambda some: list(map(read, some)), 4).detshuffle(5).batch(3).exclude(keys)
    ),
    "flatmap": lambda data, read, keys: (
        shuffled(data).flatmap(lambda s: [read(s)] * 2).batch(3).exclude(keys)
    ),
    "skipping": lambda data, read, keys: (
        shuffled(data).decode(on_error="skip").map(read).batch(3).exclude(keys)
    ),
    "cached": lambda data, read, keys: (
        samples(data).sharding_filter().map(read).in_memory_cache().batch(3).exclude(keys)
    ),
    "two laps": lambda data, read, keys: (
        shuffled(data).cycle(2).detshuffle(4).map(read).batch(3).exclude(keys)
    ),
}
some_numbers = st.frozensets(st.sampled_from(EVERY), max_size=20)


@settings(max_examples=60)
@given(st.sampled_from(list(GRAPHS)), st.integers(1, 9), some_numbers, some_numbers)
def test_the_keys_may_change_on_resume_and_the_other_samples_keep_their_order(
    data, name, steps, before, after
):
    def pipe(numbers):
        return GRAPHS[name](data, refusing(numbers), keys(numbers))

    whole = flat(pipe(()))
    assert flat(pipe(before)) == [n for n in whole if n not in before]
    first, states = run(pipe(before), 1, steps=steps)
    if not states[0]["finished"]:
        reached = [at for at, n in enumerate(whole) if n not in before][len(flat(first)) - 1] + 1
        rest, _ = run(pipe(after), 1, states, on_change="raise")
        assert flat(rest) == [n for n in whole[reached:] if n not in after]


def held_back(items):
    """A stage of the user's that gives each sample three samples late."""
    waiting = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > 3:
            yield waiting.popleft()
    yield from waiting


HOLDERS = {
    "flatmap": lambda pipe: pipe.flatmap(lambda sample: [number(sample)] * 2).detshuffle(6),
    "whole shuffle": lambda pipe: pipe.flatmap(lambda sample: [number(sample)] * 2).detshuffle(),
    "filter": lambda pipe: pipe.map(number).filter(lambda n: n % 5).detshuffle(6).detshuffle(3),
    "compose": lambda pipe: pipe.compose(held_back).map(number),
    "flatmap and compose": lambda pipe: (
        pipe.flatmap(lambda sample: [sample] * 2).compose(held_back).map(number)
    ),
    "scan": lambda pipe: pipe.scan(lambda _, sample: (None, [sample] * 3), None).map(number),
    "batches": lambda pipe: pipe.batch(3).detshuffle(3).unbatch().compose(iter).map(number),
    "batches of values": lambda pipe: (
        pipe.map(dict).batch(3).detshuffle(3).unbatch().compose(iter).map(number)
    ),
    "a batch that is partly given": lambda pipe: (
        pipe.batch(4).unbatch().scan(lambda _, s: (0, [s]), 0).map(number)
    ),
}


@pytest.mark.filterwarnings("ignore:.*excluded keys have changed")
@settings(max_examples=80)
@given(
    st.sampled_from(list(HOLDERS)),
    st.lists(st.tuples(st.integers(1, 12), some_numbers), min_size=1, max_size=4),
    st.booleans(),
)
def test_samples_that_a_stage_holds_after_reading_them_may_be_excluded(data, name, legs, keeps_keys):
    pipe = HOLDERS[name](shuffled(data))
    due, ever_excluded = Counter(pipe), set()
    found, states = run(pipe, 1, steps=7)
    seen = Counter(found)
    for steps, excluded in [*legs, (None, legs[-1][1] if keeps_keys else ())]:
        found, states = run(pipe.exclude(keys(excluded)), 1, states, steps, on_change="raise")
        assert not set(found) & set(excluded)
        seen, ever_excluded = seen + Counter(found), ever_excluded.union(excluded)
        if states[0]["finished"]:
            break
    assert all(seen[n] <= due[n] if n in ever_excluded else seen[n] == due[n] for n in EVERY)


def test_samples_that_wait_in_collated_batches_are_excluded_too(data):
    pipe = batches(data, 2).collate().detshuffle(3).map(lambda batch: batch.tolist())
    excluded = set(EVERY[::2])
    first, states = run(pipe, 1, steps=2)
    second, states = run(pipe.exclude(keys(excluded)), 1, states, 2)
    rest, _ = run(pipe.exclude(keys(excluded)), 1, states)
    assert sorted(flat(second, rest)) == sorted(set(EVERY) - excluded - set(flat(first)))


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("has_been_dealt", [False, True])
def test_it_may_be_added_ahead_of_ranks_that_take_items_in_turn(data, caplog, has_been_dealt, lag):
    excluded = EVERY[2::3] if has_been_dealt else EVERY[20::3]
    pipe = samples(data).flatmap(lambda sample: [number(sample)] * 2).sharding_filter().batch(2)
    _, states = run(pipe, 3, steps=3, lag=lag)
    rest, _ = run(pipe.exclude(keys(excluded)), 3, states, on_change="raise")
    assert sorted(flat(rest)) == [n for n in EVERY[9:] if n not in excluded for _ in range(2)]
    assert ("dealt again" in caplog.text) == has_been_dealt


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("later_stage", ["bucket", "mux"])
def test_a_shift_of_the_turns_is_found_behind_a_stage_that_reads_its_input_later(data, later_stage, steps):
    """A bucket first gives what it had held, and a mux may begin with its other input."""
    dealt = samples(data).flatmap(lambda sample: [number(sample)] * 3).sharding_filter()
    others = [] if later_stage == "bucket" else list(range(100, 120))
    if later_stage == "bucket":
        pipe = dealt.detshuffle(1).bucket(int, batch_size=1, buffer_size=8)
    else:
        pipe = dealt.mux(sp.from_iterable(others).sharding_filter()).map(lambda n: [n])
    first, states = run(pipe, 2, steps=steps)
    rest, _ = run(pipe.exclude(keys([0])), 2, states, on_change="raise")
    assert sorted(n for n in flat(first, rest) if n) == sorted([*EVERY[1:]] * 3 + others)


def test_looking_for_a_shift_does_not_read_on_to_a_later_part_of_a_concat(data):
    part, decoded = samples(data).filter(number).sharding_filter(), []
    pipe = part.concat(part).map(lambda sample: decoded.append(number(sample)))
    _, states = run(pipe, 2, steps=3)
    decoded.clear()
    ranked(pipe.exclude(keys([40])), 0, 2).load_state_dict(states)
    assert sorted(decoded) == [7, 8, 9, 10]  # each rank's next two samples


def test_ranks_that_cannot_be_dealt_their_items_again_refuse_with_the_reason(data):
    pipe = samples(data).compose(held_back).map(number).sharding_filter()
    _, states = run(pipe, 2, steps=5)
    with pytest.raises(sp.StateError, match=r"has just dealt.*at its stage compose"):
        run(pipe.exclude(keys([2])), 2, states)


def test_a_resize_may_follow_at_once_and_another_change_is_asked_to_wait(data):
    def pipe(buffer):
        return shuffled(data).flatmap(lambda sample: [number(sample)] * 2).detshuffle(buffer)

    even = keys(EVERY[::2])
    first, states = run(pipe(6), 2, steps=3)
    second, states = run(pipe(6).exclude(even), 2, states, 2)
    with pytest.raises(sp.StateError, match="Take some more steps first"):
        run(pipe(4).exclude(even), 2, states)
    third, states = run(pipe(6).exclude(even), 3, states, 2)
    rest, _ = run(pipe(6).exclude(even), 1, states)
    assert sorted(n for n in first + second + third + rest if n % 2) == sorted([*EVERY[1::2]] * 2)
    assert all(n % 2 for n in second + third + rest)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("ranks", "lag"), [(2, 0), (2, 2), (3, 0), (3, 2)])
def test_it_may_be_added_on_any_resume(data, workers, ranks, lag):
    shards, excluded = sp.list_shards(data, index=True), set(EVERY[::3])
    first, states = run(batches(shards), 2, steps=3, lag=lag)
    pipe = shuffled(shards).map(refusing(excluded - set(flat(first)))).batch(3).exclude(keys(excluded))
    rest, _ = run(pipe, ranks, states, workers=workers, on_change="raise", uneven="pad")
    assert sorted(flat(rest)) == sorted(set(EVERY) - excluded - set(flat(first)))


def test_it_may_be_added_in_an_epoch_that_has_been_resized(data):
    first, states = run(batches(data), 2, steps=3, lag=2)
    second, states = run(batches(data), 1, states, 1)
    rest, _ = run(batches(data).exclude(keys(EVERY[::2])), 1, states, on_change="raise")
    assert sorted(flat(rest)) == sorted(set(EVERY[1::2]) - set(flat(first, second)))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_change_of_keys_is_exact_although_the_position_is_behind(data, ranks):
    before, after = EVERY[::2], EVERY[::3]
    first, states = run(batches(data).exclude(keys(before)), 1, steps=3, lag=2)
    rest, _ = run(batches(data).exclude(keys(after)), ranks, states)
    whole = flat(batches(data))
    assert sorted(flat(rest)) == sorted(set(whole[whole.index(first[-1][-1]) + 1 :]) - set(after))


def test_a_change_to_a_list_that_was_too_long_to_save_is_refused_if_the_position_is_behind(data):
    _, states = run(batches(data).exclude(keys(range(40, 1100))), 1, steps=3, lag=1)
    with pytest.raises(sp.StateError, match="excluded keys have changed"):
        run(batches(data).exclude(["00002"]), 1, states)


GROUPINGS = {
    "best fit": lambda pipe: pipe.map(lambda n: [n + 1] * 3).pack(7, window=4),
    "concatenated": lambda pipe: pipe.map(lambda n: [n + 1] * 3).pack(7, method="concat"),
    "sorted": lambda pipe: pipe.map(lambda n: n + 1).bucket(lambda n: n % 4, batch_size=3, buffer_size=9),
    "binned": lambda pipe: pipe.map(lambda n: n + 1).bucket(lambda n: n % 4, batch_size=3, boundaries=[0, 2]),
}


@settings(max_examples=60)
@given(
    st.sampled_from(list(GROUPINGS)),
    st.lists(st.tuples(st.integers(1, 4), st.none() | some_numbers), min_size=1, max_size=3),
    some_numbers,
    st.booleans(),
)
def test_samples_that_pack_or_bucket_holds_may_be_excluded(data, name, legs, last, changes_buffer):
    seen, states, ever_excluded, has_stage = Counter(), None, set(), False
    for steps, excluded in [*legs, (None, last)]:
        pipe = GROUPINGS[name](
            shuffled(data, buffer=5 if changes_buffer and steps is None else 8).map(number)
        )
        if has_stage := has_stage or excluded is not None:
            pipe = pipe.exclude(keys(excluded or ()))
        groups, states = run(pipe, 1, states, steps)
        found = [
            int(n) - 1
            for group in groups
            for n in (group if type(group) is list else group["input_ids"])
            if n
        ]
        assert not set(found) & set(excluded or ())
        seen, ever_excluded = seen + Counter(found), ever_excluded.union(excluded or ())
        if states[0]["finished"]:
            break
    due = 1 if name in ("sorted", "binned") else 3
    assert all(seen[n] <= due if n in ever_excluded else seen[n] == due for n in EVERY)


def test_the_error_for_a_sample_that_kills_workers_advises_it(data):
    pipe = shuffled(data).map(lambda sample: os._exit(1) if number(sample) == 20 else number(sample)).batch(3)
    first = []
    with loader(pipe, 2) as crashing, pytest.raises(sp.WorkerError, match=r"add \.exclude\(") as caught:
        first.extend(iter(crashing))
    rest, _ = run(pipe.exclude([caught.value.key]), 1, crashing.state_dict(), workers=2, on_change="raise")
    assert flat(first, rest) == [n for n in flat(batches(data)) if n != 20]


def test_excluded_samples_of_an_indexed_store_are_not_downloaded(tmp_path, s3):
    (tmp_path / "data").mkdir()
    write_tar(tmp_path / "data/0.tar", bulky_members(range(40), 100_000))
    s3.upload(tmp_path / "data")
    pipe = (
        shuffled(sp.list_shards(f"{s3.bucket}/data/0.tar", index=True))
        .map(number)
        .exclude(keys(range(2, 40)))
    )
    with loader(pipe) as reading:
        assert sorted(reading) == [0, 1]
        assert 200_000 < reading.stats()["bytes_downloaded"] < 500_000


def test_a_million_keys_from_a_file_keep_the_fast_path_and_stay_out_of_the_state(data, tmp_path):
    (file := tmp_path / "keys.txt").write_text("\n".join(keys(range(3, 1_000_003))))
    pipe = sp.graph("embeddings", data, fields="cls", batch_size=2, exclude=file)
    assert "Fast path: whole batches" in pipe.explain(sp.MultiProcessingReadingService(1))
    [epoch] = epochs(pipe, 1, workers=1)
    assert sorted(n for [labels] in epoch for n in labels.tolist()) == [0, 1, 2]
    assert len(str(run(pipe, 1, steps=1)[1])) < 2000


@pytest.mark.parametrize(
    "text", [b"00001\n00003", b"\xef\xbb\xbf00001\r\n\r\n 00003 \r\n", b"00001\r00003\r"]
)
def test_a_file_of_keys_as_people_save_it(data, tmp_path, text):
    (tmp_path / "keys.txt").write_bytes(text)
    assert samples(data).exclude(str(tmp_path / "keys.txt")).map(number).peek(3) == [0, 2, 4]


def test_wrong_arguments(data, tmp_path):
    (tmp_path / "wide.txt").write_text("00001", "utf-16")
    for wrong, words in [
        ("00001", "pass a list"),
        ([1], "keys are text"),
        (1, "keys are text"),
        (tmp_path / "wide.txt", "UTF-8"),
    ]:
        with pytest.raises(sp.GraphError, match=words):
            samples(data).exclude(wrong)
    for pipe in sp.list_shards(data), sp.list_shards(data).load_tar(), sp.from_iterable("ab"):
        with pytest.raises(sp.GraphError, match="after group_by_key"):
            pipe.exclude(["a"])


def test_an_endless_stream_of_excluded_samples_raises(data):
    with pytest.raises(sp.SampleError, match="Every key is excluded"):
        next(iter(samples(data).cycle().exclude(keys(EVERY))))


@pytest.mark.parametrize("buffer_size", [None, 5, 100])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("change", ["added", "removed", "removed after a split of shards"])
def test_it_cannot_silently_reorder_a_shuffle_of_pairs(data, buffer_size, ranks, change):
    """`zip` hands on no placeholder, and only one of the two graphs notes a digest of what it has read."""
    splits_shards = "split" in change

    def graph(excludes):
        read = samples(sp.list_shards(data).sharding_filter() if splits_shards else data)
        read = read.exclude(keys([3])) if excludes else read
        pairs = read.zip(read).detshuffle(buffer_size)
        return (
            (pairs if splits_shards else pairs.sharding_filter()).map(lambda pair: number(pair[0])).batch(1)
        )

    _, states = run(graph(change != "added"), ranks, steps=4)
    with pytest.raises(sp.StateError, match=r"cannot be dealt again|reads again on resume"):
        run(graph(change == "added"), ranks, states)


def test_it_may_be_added_for_pairs_that_a_shuffle_has_not_reached(data):
    def graph(read):
        return read.zip(read).detshuffle(5).sharding_filter().map(lambda pair: number(pair[0])).batch(1)

    first, states = run(graph(samples(data)), 2, steps=4)
    rest, _ = run(graph(samples(data).exclude(keys([40]))), 2, states)
    assert sorted(flat(first, rest)) == [n for n in EVERY if n != 40]
