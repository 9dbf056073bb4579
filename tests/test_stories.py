"""The answers of the FAQ that take several features together."""

import io
import json
import shlex
import sys

import numpy as np
import pytest
import torch
from torchvision import transforms

import shardpipes as sp
from support import (
    contents,
    encoded,
    epochs,
    noise_image,
    number,
    numbered_shards,
    ranked,
    run_script,
    samples,
)


def test_a_resampled_graph_under_accelerate(pictures):
    script = """
        import json, sys, torch, accelerate, shardpipes as sp
        from torchvision.transforms.functional import pil_to_tensor

        pipe = sp.list_shards(sys.argv[1]).resample().load_tar().group_by_key().shuffle(1000)
        pipe = pipe.decode("pil", on_error="skip").to_tuple("jpg;png").map(lambda one: pil_to_tensor(one[0]))
        pipe = pipe.with_epoch(40).batch(8).collate(lambda images: {"x": torch.stack(images), "y": "text"})
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.state.device = torch.device("meta")
        workers = sp.MultiProcessingReadingService(12)
        loader = accelerator.prepare(sp.DataLoader2(pipe, reading_service=workers))
        print(json.dumps([[batch["x"].device.type, len(batch["x"]), batch["y"]] for batch in loader]))
    """
    assert json.loads(run_script(script, pictures)) == [["meta", 8, "text"]] * 5


def test_two_shards_through_a_command_on_more_ranks_and_workers(s3):
    for shard, numbers in enumerate([range(9), range(9, 14)]):
        with sp.TarWriter(stream := io.BytesIO()) as writer:
            for n in numbers:
                writer.write(
                    {"__key__": str(n), "image": encoded(noise_image(n)), "label": str(n), "metadata": "{}"}
                )
        s3.fs.pipe(f"{s3.bucket}/{shard}.tar", stream.getvalue())
    copy = "import s3fs, sys; sys.stdout.buffer.write(s3fs.S3FileSystem().cat(sys.argv[1]))"
    shards = sp.list_shards(
        f"pipe:{shlex.join([sys.executable, '-c', copy])} {s3.bucket}/{{0..1}}.tar", index=True
    )
    transform = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    pipe = shards.detshuffle().sharding_filter().load_tar().group_by_key().detshuffle(9)
    pipe = pipe.decode(fields={"image": "jpg", "label": "cls"}).map(
        lambda s: (transform(s["image"]), s["label"])
    )
    loaders = [ranked(pipe.batch(2).collate(), rank, 3, 2, "pad", mark_padding=True) for rank in range(3)]
    steps = [list(loader) for loader in loaders]
    assert list(map(len, steps)) == list(map(len, loaders)) == [3, 3, 3]
    labels = torch.cat([labels for rank in steps for (_, labels), is_padding in rank if not is_padding])
    assert sorted(labels.tolist()) == list(range(14))


def test_a_split_of_ones_own(numbered):
    def own(rank):
        shards = sp.list_shards(numbered).filter(lambda url: int(url[-7:-4]) % 2 == rank).replicate()
        return list(ranked(shards.load_tar().group_by_key().map(number), rank, 2, workers=2))

    assert (own(0), own(1)) == ([*range(7), *range(18, 23)], list(range(7, 18)))


def test_ranks_that_are_named_take_equal_steps_without_a_process_group(numbered):
    pipe = sp.list_shards(numbered, index=True).sharding_filter().load_tar().group_by_key().map(number)
    services = [sp.DistributedReadingService(rank=rank, world_size=4) for rank in range(4)]
    steps = [list(sp.DataLoader2(pipe, reading_service=one, mark_padding=True)) for one in services]
    assert list(map(len, steps)) == [6] * 4
    assert sorted(n for rank in steps for n, is_padding in rank if not is_padding) == list(range(23))


def test_a_length_is_counted_declared_or_fixed(numbered):
    unindexed = samples(numbered).map(number)
    indexed = sp.list_shards(numbered, index=True).load_tar().group_by_key().map(number)
    assert (len(indexed), list(indexed)) == (23, list(range(23)))
    with pytest.raises(TypeError, match="not known"):
        len(unindexed)
    declared, fixed = unindexed.with_length(25), unindexed.with_epoch(25)
    assert (len(declared), list(declared)) == (25, list(range(23)))
    assert (len(fixed), list(fixed)) == (25, [*range(23), 0, 1])


def test_a_small_validation_set(tmp_path):
    shards = sp.list_shards(numbered_shards(tmp_path, [5]), index=True)
    pipe = sp.graph("samples", shards, train=False).map(number)
    cached = [pipe.in_memory_cache().batch(2) for _ in range(7)]  # a rank's process has a cache of its own
    loaders = [ranked(cached[rank], rank, 7, uneven=None) for rank in range(7)]
    for _ in range(2):
        assert [n for loader in loaders for batch in loader for n in batch] == list(range(5))
        (tmp_path / "000.tar").unlink(missing_ok=True)  # so the second epoch can only come from memory


def test_one_buffer_mixes_all_shards_whatever_the_workers(tmp_path):
    pipe = samples(numbered_shards(tmp_path, [100] * 100)).detshuffle(10_000).map(number)
    [order] = np.array(epochs(pipe, 1, workers=16))
    assert sorted(order) == list(range(10_000))
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.04
    assert (
        62 < np.mean([len(set(hundred // 100)) for hundred in order.reshape(100, 100)]) < 65
    )  # 63.6 by chance
    report = pipe.batch(100).dry_run()
    assert report.mixing == pytest.approx(report.best_mixing, rel=0.05)


def test_stored_batches_are_unbatched_shuffled_and_batched_again(tmp_path):
    blocks = np.arange(60).reshape(5, 6, 2)
    sp.from_iterable([{"__key__": str(n), "npy": block} for n, block in enumerate(blocks)]).save(
        tmp_path / "%d.tar"
    )
    for source in (sp.from_iterable(blocks), samples(tmp_path).decode().map(lambda sample: sample["npy"])):
        [batches] = epochs(source.unbatch().detshuffle(20).batch(8).collate(), 1, workers=2)
        rows = torch.cat(batches).tolist()
        assert rows != sorted(rows) == blocks.reshape(30, 2).tolist()


def test_the_embeddings_graph_gives_stacked_fields(tmp_path):
    vectors = np.arange(20, dtype=np.float32).reshape(10, 2)
    rows = [{"__key__": str(n), "npy": vector, "cls": n} for n, vector in enumerate(vectors)]
    [(stacked, labels)] = sp.graph("embeddings", sp.from_iterable(rows).save(tmp_path / "%d.tar"))
    assert sorted(labels.tolist()) == list(range(10))
    assert stacked.tolist() == vectors[labels].tolist()


def test_a_subset_is_chosen_by_a_small_field_and_saved(bulky, tmp_path):
    subset = samples(bulky).filter(lambda sample: number(sample) % 100 == 7)
    with sp.DataLoader2(subset.decode()) as loader:
        assert [sample["cls"] for sample in loader] == [7, 107, 207, 307]
        assert 4 * 30_000 < loader.stats()["bytes_read"] < 5 * 30_000  # of 400 samples with 30 KB each
    saved = subset.save(tmp_path / "%d.tar", reading_service=sp.MultiProcessingReadingService(2))
    assert contents(samples(saved)) == contents(subset)


def test_a_generator_becomes_a_stage():
    def running_total(items):
        total = 0
        for item in items:
            total += item
            yield total

    assert epochs(sp.from_iterable([1, 2, 3]).compose(running_total), 1, workers=2) == [[1, 3, 6]]
