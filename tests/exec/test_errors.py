"""An error says where it happened, and comes at its place in the stream."""

import threading
import traceback

import pytest

import shardpipes as sp
from support import encoded, loader, noise_image, number, numbered_shards, samples, write_tar

pytestmark = pytest.mark.parametrize("workers", [0, 2])


def until_error(pipe, workers, kind):
    """The items before the error, the error, and its traceback as the user sees it."""
    items = []
    with loader(pipe, workers) as running, pytest.raises(kind) as caught:
        items.extend(running)
    return items, caught.value, "".join(traceback.format_exception(caught.value))


def test_a_cut_shard(tmp_path, workers):
    shard = numbered_shards(tmp_path, [2, 4]) / "001.tar"
    shard.write_bytes(shard.read_bytes()[: 2 * 2048 + 1024 + 512 + 3])
    items, error, shown = until_error(samples(tmp_path).map(number), workers, sp.ShardError)
    assert items == [0, 1, 2, 3]
    assert (error.stage, error.url, error.key) == ("load_tar", str(shard), "00004")
    assert "cut short" in str(error)
    assert "inside member '00004.txt'" in str(error)
    assert "shard_reader.py" in shown


def test_a_bad_image(tmp_path, workers):
    good = encoded(noise_image(0))
    shard = write_tar(tmp_path / "a.tar", [("a.jpg", good), ("b.jpg", good[:-200]), ("c.jpg", good)])
    items, error, shown = until_error(samples(shard).decode().to_tuple("__key__"), workers, sp.SampleError)
    assert items == [("a",)]
    assert str(error).startswith(f"stage decode, shard {str(shard)!r}, key 'b', field 'jpg': OSError")
    assert "ImageFile.py" in shown


def test_an_exception_in_a_users_function(numbered, workers):
    def fussy(label):
        if label == 9:
            raise KeyError("not nine")
        return label

    pipe = samples(numbered).detshuffle(1).map(number).map(fussy).batch(2).collate()
    items, error, shown = until_error(pipe, workers, sp.SampleError)
    assert [batch.tolist() for batch in items] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert (error.stage, error.url, error.key) == ("map(fussy)", str(numbered / "003.tar"), "00009")
    assert isinstance(error.__cause__, KeyError)
    assert 'in fussy\n    raise KeyError("not nine")' in shown
    assert ("In worker " in shown) == bool(workers)


def test_an_exception_that_cannot_be_pickled(workers):
    def fail(_):
        raise ValueError("held", threading.Lock())

    _, error, shown = until_error(sp.from_iterable([0]).map(fail), workers, sp.SampleError)
    assert "ValueError: ('held'" in str(error)
    assert "in fail" in shown


def test_stop_iteration_in_a_function_does_not_end_the_epoch(workers):
    _, error, _ = until_error(sp.from_iterable([0]).map(lambda _: next(iter([]))), workers, sp.SampleError)
    assert "StopIteration" in str(error)


def test_a_missing_field_lists_those_there_are(tmp_path, workers):
    shard = write_tar(tmp_path / "a.tar", [("take 2.0.mp3", b"")])
    _, error, _ = until_error(samples(shard).to_tuple("mp3"), workers, sp.SampleError)
    assert "['0.mp3']" in str(error)
    assert 'key="last_dot"' in str(error)


def test_a_run_that_bad_data_stopped_goes_on_with_skip(workers):
    def pipe(on_error):
        return sp.from_iterable([1, 2, 0, 4]).map(lambda x: 4 // x, on_error=on_error)

    with loader(pipe("raise"), workers) as stopped, loader(pipe("skip"), workers) as resumed:
        with pytest.raises(sp.SampleError):
            list(stopped)
        resumed.load_state_dict(stopped.state_dict())
        assert list(resumed) == [1]


def test_a_value_that_cannot_travel(workers):
    pipe = sp.from_iterable([0]).map(lambda _: threading.Lock())
    _, error, _ = until_error(pipe, workers + 1, sp.WorkerError)
    assert "cannot pickle '_thread.lock'" in str(error)


def test_the_member_of_a_batch_that_cannot_be_pickled_is_named(numbered, workers):
    pipe = samples(numbered).map(lambda sample: threading.Lock() if sample["cls"] == b"5" else 0).batch(8)
    assert until_error(pipe, workers + 1, sp.WorkerError)[1].key == "00005"
