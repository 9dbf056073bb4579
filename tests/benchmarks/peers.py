"""The other loaders, set up as their documentation advises. Converting the data for them is not timed."""

import atexit
import multiprocessing
import os
import random
import shutil
import tempfile
from itertools import groupby, islice

import harness
import torch
import webdataset as wds

import shardpipes as sp

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
BUFFER = 2000
PACKAGES = "webdataset", "litdata", "megatron-energon", "mosaicml-streaming", "spdl"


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


def litdata_loader(folder, convert, batch, workers, pin_memory=False, **options):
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
        dataset, batch_size=batch, num_workers=workers, persistent_workers=workers > 0, pin_memory=pin_memory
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


def mosaic_loader(folder, columns, convert, prepare, batch, workers, **options):
    """MosaicML Streaming on its own format, which has these `columns`. `prepare` is given each sample."""
    import streaming

    def write(target):
        with streaming.MDSWriter(out=str(target), columns=columns, size_limit="64mb") as writer:
            for sample in sp.list_shards(folder).load_tar().group_by_key():
                writer.write(convert(sample))

    class Prepared(streaming.StreamingDataset):
        def __getitem__(self, index):
            return prepare(super().__getitem__(index))

    # Two datasets may not share a local folder, so each process links the shards into a folder of its own.
    path, local = harness.dataset(f"{folder.name}-mosaic", write), tempfile.mkdtemp(dir=harness.DATA)
    shutil.copytree(path, local, copy_function=os.link, dirs_exist_ok=True)
    atexit.register(shutil.rmtree, local)
    dataset = Prepared(local=local, shuffle=True, shuffle_block_size=BUFFER, batch_size=batch)
    return torch_loader(dataset, batch, workers, **options)


class SpdlLoader:
    """A pipeline of threads, as SPDL advises: read the tars, shuffle, prepare concurrently, and stack."""

    def __init__(self, urls, prepare, stack, batch, threads):
        torch.set_num_threads(1)
        self._urls, self._prepare, self._stack = urls, prepare, stack
        self._batch, self._threads = batch, threads

    def __iter__(self):
        from spdl.pipeline import PipelineBuilder

        samples = wds.filters._shuffle(self._samples(), BUFFER, BUFFER)
        batches = iter(lambda: list(islice(samples, self._batch)), [])
        builder = PipelineBuilder().add_source(batches).pipe(self._make_batch, concurrency=self._threads)
        pipeline = builder.add_sink(2 * self._threads).build(num_threads=self._threads)
        with pipeline.auto_stop():
            yield from pipeline

    def _make_batch(self, samples):
        """A task is a whole batch, since a task for each sample would cost more in the event loop."""
        return self._stack(list(map(self._prepare, samples)))

    def _samples(self):
        import spdl.io

        for url in random.sample(self._urls, len(self._urls)):
            with open(url, "rb") as file:
                members = spdl.io.iter_tarfile(file)
                for _, group in groupby(members, lambda member: member[0].partition(".")[0]):
                    yield {name.partition(".")[2]: data for name, data in group}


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
