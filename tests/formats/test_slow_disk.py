"""Local shards are opened one after another only while the disk keeps nobody waiting."""

import os
import threading

import pytest

import shardpipes as sp
from support import number, numbered_shards, samples


@pytest.mark.parametrize("quick_ones", [0, 2])
def test_shards_that_wait_for_the_disk_do_so_together(tmp_path, monkeypatch, quick_ones):
    shards = sp.list_shards(numbered_shards(tmp_path, [3] * (quick_ones + 4)), index=False)
    pipe = shards.load_tar(interleave=8).group_by_key().map(number)
    expected = list(samples(tmp_path, interleave=8).map(number))
    slow = {str(path) for path in sorted(tmp_path.glob("*.tar"))[quick_ones:]}
    everyone, real_open = threading.Barrier(4, timeout=60), os.open

    def open_with_the_others(path, *arguments, **options):
        if path in slow:
            slow.remove(path)
            everyone.wait()
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", open_with_the_others)
    assert (list(pipe), slow) == (expected, set())
