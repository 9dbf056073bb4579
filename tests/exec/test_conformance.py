"""Every service gives the batches, the errors and the states of the others."""

import gc
import itertools
import os
import random
import threading
from itertools import islice

import psutil
import pytest
import torch

import shardpipes as sp
from row_files import file_bytes, write_megatron
from servers import ray_cluster
from support import eventually, number, samples, until_error

SERVICES = {
    "in process": sp.InProcessReadingService(),
    "threads": sp.ThreadedReadingService(3),
    "processes": sp.MultiProcessingReadingService(2),
    "ray": sp.RayReadingService(2),
}


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with ray_cluster(2):
        yield


@pytest.fixture(params=SERVICES)
def service(request):
    return SERVICES[request.param]


def training(urls):
    pipe = sp.graph("image_classification", urls, batch_size=4, image_size=64, shuffle_buffer=5, interleave=2)
    return pipe.map(lambda batch, rng: (*batch, rng.random()))


def run(pipe, service):
    with sp.DataLoader2(pipe, reading_service=service, seed=3) as loader:
        return [(batch, loader.state_dict()) for _ in range(2) for batch in loader]


@pytest.mark.parametrize("route", ["local", "http", "http indexed"])
def test_batches_and_states(service, pictures, web, route):
    web.folder = pictures
    shards = sp.list_shards(
        pictures if route == "local" else f"{web.url}/{{0..2}}.tar", index="indexed" in route
    )
    sp.testing.assert_same(run(training(shards), service), run(training(shards), None))


@pytest.mark.parametrize("name", ["a.bin", "a.jsonl"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_packed_rows_and_their_states(service, tmp_path, web, name, is_remote):
    documents = [list(range(n, n + n % 50)) for n in range(150)]
    write_megatron(tmp_path / "a.bin", documents)
    (tmp_path / "a.jsonl").write_bytes(file_bytes("jsonl", [{"input_ids": one} for one in documents]))
    pipe = sp.graph("text_packed", f"{web.url if is_remote else tmp_path}/{name}", length=32, labels=True)
    sp.testing.assert_same(run(pipe, service), run(pipe, None))


@pytest.mark.parametrize(("one", "other"), list(itertools.permutations(SERVICES, 2)))
def test_a_state_from_any_service_resumes_on_any_other(pictures, one, other):
    pipe = training(pictures).compose(lambda batches: ((*batch, random.random()) for batch in batches))
    for graph in (training(pictures), pipe):
        sp.testing.assert_resumable(
            graph, reading_service=SERVICES[one], resume_service=SERVICES[other], epochs=1
        )


def test_errors_and_skips(service, numbered):
    def pipe(on_error):
        return samples(numbered).map(lambda sample: 1 / (number(sample) - 9), on_error=on_error).batch(2)

    with sp.DataLoader2(pipe("raise"), reading_service=service) as loader:
        items, error = until_error(loader, sp.SampleError)
    expected = until_error(pipe("raise"), sp.SampleError)
    assert (items, str(error), type(error.__cause__)) == (expected[0], str(expected[1]), ZeroDivisionError)
    with sp.DataLoader2(pipe("skip"), reading_service=service) as loader:
        assert (list(loader), loader.stats()["skipped"]) == (list(pipe("skip")), {"map(<lambda>)": 1})


def test_every_kind_of_reference_and_value_travels(service, numbered):
    members = sp.list_shards(numbered).load_tar()
    grouped = members.filter(lambda member: member["data"] != b"3").group_by_key()
    large = (
        samples(numbered).map(lambda s: torch.full((9000,), number(s))).detshuffle(3).map(torch.Tensor.neg_)
    )
    pipe = members.zip(grouped, large, samples(numbered).filter(lambda s: s["__key__"] > "00004")).batch(3)
    sp.testing.assert_same(run(pipe, service), run(pipe, None))


def test_with_a_distributed_service(service, pictures):
    pipe = training(sp.list_shards(pictures, index=True))
    for rank in range(3):
        ranks = sp.DistributedReadingService(rank=rank, world_size=3)
        sp.testing.assert_same(run(pipe, sp.SequentialReadingService(ranks, service)), run(pipe, ranks))


def test_a_shard_that_vanishes_is_the_same_error(service, bulky_indexed, web):
    web.folder = bulky_indexed
    web.fault = lambda request: 404 if request.path == "/s-1.tar" and request.size > 512 else None
    pipe = samples(f"{web.url}/s-{{0..2}}.tar").map(number)
    with sp.DataLoader2(pipe, reading_service=service) as loader:
        items, error = until_error(loader)
    assert (items, error.stage, error.url, error.key) == (
        list(range(200)),
        "load_tar",
        f"{web.url}/s-1.tar",
        "00200",
    )


def test_kept_batches_stay_valid_and_may_be_changed(service):
    pipe = sp.from_iterable(range(40)).map(lambda n: torch.full((100_000,), n)).batch(2).collate()
    with sp.DataLoader2(pipe, reading_service=service) as loader:
        kept = [batch.neg_() for _ in range(3) for step, batch in enumerate(loader) if step % 3 == 0]
    sp.testing.assert_same(kept, [-batch for batch in pipe][::3] * 3)


def test_the_trainers_generators_are_left_alone(service, pictures):
    def draws(between):
        torch.manual_seed(0)
        return [torch.rand(()).item() for _ in between]

    with sp.DataLoader2(training(pictures), reading_service=service) as loader:
        assert draws(loader) == draws(range(8))


def test_500_short_epochs_with_early_exits_leave_everything_flat(service, numbered, spool):
    earlier = set(psutil.Process().children(recursive=True)), threading.active_count()

    def usage():
        gc.collect()
        eventually(lambda: threading.active_count() <= earlier[1] and not list(spool.glob("*/*/*.part")))
        processes = [psutil.Process(), *set(psutil.Process().children(recursive=True)) - earlier[0]]
        eventually(lambda: all(process.num_threads() == 1 for process in processes[1:]))
        links = [f"/proc/{processes[-1].pid}/fd/{fd}" for fd in os.listdir(f"/proc/{processes[-1].pid}/fd")]
        shared = [
            os.stat(link).st_blocks for link in links if os.path.exists(link) and "memfd" in os.readlink(link)
        ]
        memory = sum(process.memory_info().rss for process in processes) + 512 * max(shared, default=0)
        return len(processes), sum(process.num_fds() for process in processes), memory

    shards = sp.list_shards([numbered / "000.tar", f"pipe:cat {numbered}/003.tar"]).detshuffle()
    pipe = (
        shards.load_tar()
        .group_by_key()
        .map(lambda sample: torch.full((50_000,), number(sample)))
        .batch(2)
        .collate()
    )
    measures = []
    with sp.DataLoader2(pipe, reading_service=service) as loader:
        for epochs in (100, 400):
            for epoch in range(epochs):
                assert len(list(islice(loader, 2 + epoch % 9))) == min(2 + epoch % 9, 9)
            assert len(list(loader)) == 9
            measures.append(usage())
    (processes, descriptors, memory), later = measures
    assert later[0] == processes
    assert later[1] <= descriptors + 4  # a worker keeps the shards that it has read open
    assert later[2] - memory < 100 << 20  # a batch left over from each epoch would make 320 MB
