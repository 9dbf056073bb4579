"""The other loaders, set up as their documentation advises. Converting the data for them is not timed."""

import multiprocessing
import os
import shutil

import harness
import torch
import webdataset as wds

import shardpipes as sp

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
BUFFER = 2000


def shards(folder):
    return sorted(map(str, folder.glob("*.tar")))


def ours(pipe, workers):
    return sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(workers))


def webdataset_samples(urls, workers):
    return wds.WebDataset(urls, shardshuffle=len(urls)).shuffle(BUFFER // max(workers, 1))


def torch_loader(dataset, batch, workers, **options):
    """Batches are stacked in the workers, straight into shared memory."""
    return torch.utils.data.DataLoader(
        dataset, batch, num_workers=workers, persistent_workers=workers > 0, **options
    )


def litdata_loader(folder, convert, batch, workers, **options):
    import litdata
    from litdata.streaming.cache import Cache

    def write(target):
        cache = Cache(str(target), chunk_bytes="64MB")
        for index, sample in enumerate(sp.list_shards(folder).load_tar().group_by_key()):
            cache[index] = convert(sample)
        cache.done()
        cache.merge()

    path = harness.dataset(f"{folder.name}-litdata-{convert.__name__}", write)
    dataset = litdata.StreamingDataset(str(path), shuffle=True, drop_last=False, **options)
    return litdata.StreamingDataLoader(
        dataset, batch_size=batch, num_workers=workers, persistent_workers=workers > 0
    )


def energon_loader(name, urls, prepare, batch, workers):
    """`prepare` is given each sample's bytes, so Energon decodes nothing that is not needed."""
    from dataclasses import dataclass

    from megatron import energon

    def write(target):
        names = [os.path.basename(shutil.copy(url, target)) for url in urls]
        energon.BaseWebdatasetFactory.prepare_dataset(
            target, names, split_parts_ratio=[("train", 1.0)], workers=2
        )
        (target / ".nv-meta" / "dataset.yaml").write_text(
            "__module__: megatron.energon\n__class__: CrudeWebdataset\n"
        )

    @dataclass(kw_only=True)
    class Prepared(energon.Sample):
        value: tuple

    @energon.stateless
    def cook(sample):
        return Prepared(**energon.basic_sample_keys(sample), value=prepare(sample))

    class Encoder(energon.TaskEncoder):
        decoder = None
        cookers = (energon.Cooker(cook),)

        def batch(self, samples):
            return torch.utils.data.default_collate([sample.value for sample in samples])

    dataset = energon.get_train_dataset(
        harness.dataset(f"{name}-energon", write),
        worker_config=energon.WorkerConfig.default_worker_config(workers),
        batch_size=batch,
        shuffle_buffer_size=BUFFER // max(workers, 1),
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
        repeat=False,
    )
    return energon.get_loader(dataset, watchdog_timeout_seconds=None)


class Floor:
    """No loader: each process runs `work(its part of the items)` on data in memory, and sends a count."""

    def __init__(self, work, items, workers):
        Floor._work, Floor._items = staticmethod(work), items
        self._pool = multiprocessing.get_context("fork").Pool(workers, torch.set_num_threads, [1])

    def count(self):
        return sum(self._pool.imap_unordered(Floor._part, range(32)))

    @staticmethod
    def _part(number):
        size = -(-len(Floor._items) // 32)
        return Floor._work(Floor._items[number * size : (number + 1) * size])


def in_memory(folder):
    return list(sp.list_shards(folder).load_tar().group_by_key())
