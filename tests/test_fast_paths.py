"""Usual data takes each fast path. Every test here breaks the plain code that its fast path replaces."""

import io
import multiprocessing

import numpy as np
import pytest
import torch

import shardpipes as sp
from shardpipes._codecs import crops, text
from shardpipes._exec.processes.arena import Arena
from shardpipes._formats import local_scanner
from shardpipes._formats.tar import tar_format, vectorised_scan
from shardpipes._model import columns, reference_table, references
from shardpipes._model.blocks import Numbered
from shardpipes._tasks import program_calls
from shardpipes._transforms import decode, fields
from support import epochs, number, samples

COUNT = 600


@pytest.fixture
def forbid(monkeypatch):
    """Workers are forked, so they inherit the change."""

    def forbid(owner, name):
        def plain_path(*arguments, **options):
            raise AssertionError(f"{name} was called")

        monkeypatch.setattr(owner, name, plain_path)

    return forbid


@pytest.fixture
def whole_batches(monkeypatch):
    """A program sizes its groups by the clock, and starts with single items. Here they are always large."""
    monkeypatch.setattr(program_calls, "_FIRST_GROUP", 256)
    monkeypatch.setattr(program_calls, "perf_counter", lambda: 0.0)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    with sp.ShardWriter(f"{folder}/%d.tar", max_count=200) as writer:
        for n in range(COUNT):
            writer.write({"__key__": f"{n:04d}", "npy": np.full(4, n, "<f4"), "cls": n})
    return folder


def check_embeddings(shards, workers=0, **options):
    [batches] = epochs(sp.graph("embeddings", shards, batch_size=100, **options), 1, workers)
    features, labels = map(torch.cat, zip(*batches, strict=True))
    assert sorted(labels.tolist()) == list(range(COUNT))
    assert torch.equal(features, labels[:, None].expand(-1, 4).float())


def test_headers_are_checked_as_arrays_and_grouped_as_columns(records, forbid):
    forbid(tar_format, "careful_scan")
    forbid(vectorised_scan, "_grouped")
    assert list(samples(sp.list_shards(records, index=False)).map(number)) == list(range(COUNT))


def test_an_index_spares_the_scan(records, forbid):
    forbid(local_scanner.LocalScanner, "scan")
    check_embeddings(records)


@pytest.mark.parametrize("index", [None, False])
def test_small_samples_are_read_with_one_call_each(records, forbid, whole_batches, index):
    forbid(references.PackedSample, "load")
    forbid(references.StoredSample, "load")
    check_embeddings(sp.list_shards(records, index=index))


def test_a_batch_is_decoded_and_made_into_tuples_column_by_column(records, forbid, whole_batches):
    forbid(decode._Decoder, "__call__")
    forbid(fields, "_to_tuple")
    check_embeddings(records)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_small_samples_never_become_dicts_or_tuples(records, forbid, whole_batches, on_error, workers):
    forbid(columns.Columns, "__iter__")
    forbid(references.PackedSample, "load")
    forbid(decode._Decoder, "__call__")
    forbid(reference_table.References, "__iter__")
    check_embeddings(records, workers, on_error=on_error)


def test_the_survivors_of_a_skip_go_to_no_worker_again(pictures, monkeypatch):
    planner_only = program_calls._add_each

    def add_each(program, *arguments):
        assert "planner" in multiprocessing.current_process().name, f"a worker has run {program.label}"
        return planner_only(program, *arguments)

    pipe = sp.graph("image_classification", pictures, batch_size=7, image_size=128, on_error="skip")
    expected = list(pipe)
    monkeypatch.setattr(program_calls, "_add_each", add_each)  # which only chunks do without
    sp.testing.assert_same(epochs(pipe, 1, workers=2), [expected])


def test_groups_grow_from_single_items_when_they_are_quick(records, monkeypatch):
    sizes, load_all = [], program_calls.load_all
    monkeypatch.setattr(program_calls, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(program_calls, "load_all", lambda items: sizes.append(len(items)) or load_all(items))
    check_embeddings(records)
    assert (sizes[:3], sizes[-1]) == ([2, 4, 8], 100)  # a single item is loaded alone


def test_a_batch_is_one_task_and_is_stacked_in_shared_memory(pictures, monkeypatch):
    export = Arena.export

    def export_without_a_copy(arena, buffer):
        allocated = set(arena._allocated)
        block = export(arena, buffer)
        assert set(arena._allocated) == allocated, "the batch was copied"
        return block

    monkeypatch.setattr(Arena, "export", export_without_a_copy)
    pipe = sp.graph("image_classification", pictures, batch_size=10, image_size=128, train=False)
    sp.testing.assert_same(epochs(pipe, 1, workers=1), [list(pipe)])


@pytest.mark.parametrize("stage", ["decode_random_crop", "decode_center_crop"])
def test_a_jpeg_is_cropped_without_pillows_decoder(pictures, forbid, stage):
    forbid(crops, "open_image")
    assert {tuple(sample["jpg"].shape) for sample in getattr(samples(pictures), stage)(8)} == {(3, 8, 8)}


def test_a_bug_in_a_fast_path_is_not_hidden(records, forbid, whole_batches):
    forbid(text, "decode_classes")
    with pytest.raises(sp.PipeError, match="stage decode: its fast path failed.*decode_classes was called"):
        check_embeddings(records)


def test_unusual_samples_are_no_bug_in_a_fast_path(whole_batches):
    np.save(stream := io.BytesIO(), np.array([{"a": 1}]), allow_pickle=True)
    pickled = sp.from_iterable([{"npy": stream.getvalue()}] * 2).decode(allow_pickle=True).batch(2)
    assert [sample["npy"][0] for sample in next(iter(pickled))] == [{"a": 1}] * 2
    unlike = sp.from_iterable([{"cls": b"1"}, {"id": b"2"}]).decode().to_tuple("cls;id").batch(2)
    assert list(unlike) == [[(1,), (2,)]]


@pytest.mark.parametrize("buffer_size", [None, 50_000])
def test_a_shuffle_makes_only_the_items_of_a_list_that_it_gives(monkeypatch, buffer_size):
    made, stream = [], Numbered.__iter__
    monkeypatch.setattr(Numbered, "__iter__", lambda items: made.append(len(items)) or stream(items))
    pipe = sp.from_iterable(range(100_000)).detshuffle(buffer_size).batch(8)
    assert len(set(next(iter(pipe)))) == 8
    assert 0 < sum(made) < 100
