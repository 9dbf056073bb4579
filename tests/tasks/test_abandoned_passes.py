"""A pass that is left early lets go of its shards and buffers at once, without a garbage collection."""

import gc
import weakref

import shardpipes as sp


class Sample:
    pass


def test_a_buffer_between_two_programs_is_freed():
    alive = weakref.WeakSet()

    def make(number):
        alive.add(sample := Sample())
        return sample

    lists = sp.from_iterable(range(5000)).map(make, on_error="skip").batch(4)
    pipe = lists.detshuffle(100).map(len, on_error="skip").batch(2)
    gc.disable()
    try:
        with sp.DataLoader2(pipe) as loader:
            assert next(items := iter(loader)) == next(items) == [4, 4]
            assert len(alive) >= 400
        assert not alive
    finally:
        gc.enable()
