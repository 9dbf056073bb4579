"""What only a cluster can show. The conformance suite has the rest."""

import os
import random
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardpipes as sp
from row_files import numbered_files, read
from servers import ray_cluster
from support import epochs, eventually, fingerprints, number, run_script, samples, until_error


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(1) as running:
        yield running


def on_ray(pipe, workers=2, **options):
    return sp.DataLoader2(pipe, reading_service=sp.RayReadingService(workers, **options))


def test_removing_a_node_changes_nothing(cluster, tmp_path, caplog):
    import ray

    node = cluster.add_node(num_cpus=1)
    doomed, hold = node.node_id, tmp_path / "holding"

    def work(n):
        if ray.get_runtime_context().get_node_id() == doomed:  # so that it surely goes with a task under way
            hold.touch()
            time.sleep(9999)
        while not hold.exists():
            time.sleep(0.01)
        return torch.full((20_000,), n + random.random())

    source = sp.from_iterable(range(60)).detshuffle(9)
    with on_ray(source.map(work).batch(2).collate()) as loader, ThreadPoolExecutor(1) as thread_pool:
        removal = thread_pool.submit(
            lambda: eventually(hold.exists) or cluster.remove_node(node, allow_graceful=False)
        )
        seen = [list(loader), list(loader)]
        removal.result()
    expected = source.map(lambda n: torch.full((20_000,), n + random.random())).batch(2).collate()
    sp.testing.assert_same(seen, epochs(expected))
    assert "A task was lost" in caplog.text


def test_a_sample_that_keeps_killing_its_worker_is_named(cluster, numbered):
    def fragile(n):
        return os._exit(3) if n == 14 else n

    pipe = samples(numbered).map(number).map(fragile).batch(4)
    items, error = until_error(on_ray(pipe, 1, worker_prefetch_cnt=1), sp.WorkerError)
    assert items == list(pipe.header(3))
    assert (error.stage, error.url, error.key) == ("map(fragile)", str(numbered / "003.tar"), "00014")


def test_a_stall_names_the_stage_and_the_sample(cluster, numbered):
    def sticky(n):
        return time.sleep(9999) if n == 9 else n

    pipe = samples(numbered).map(number).map(sticky).batch(4)
    items, error = until_error(on_ray(pipe, 1, worker_prefetch_cnt=1, stall_timeout=5), sp.WorkerError)
    assert (len(items), error.stage, error.key) == (2, "map(sticky)", "00009")


def test_a_task_that_no_node_can_run_is_an_error(cluster, monkeypatch):
    monkeypatch.setattr("shardpipes._exec.ray.executor._START_SECONDS", 0.1)
    loader = on_ray(
        sp.from_iterable([1]).map(str), task_options={"resources": {"absent": 1}}, stall_timeout=0.1
    )
    with pytest.raises(sp.WorkerError, match="has not started a task"):
        list(loader)


def test_workers_need_none_of_the_trainers_files(cluster, tmp_path, numbered):
    copy = shutil.copytree(numbered, tmp_path / "data")

    def removing(sample):
        shutil.rmtree(copy, ignore_errors=True)
        return sample

    # One task, in which all samples but the first are loaded after the files have gone.
    assert list(on_ray(samples(copy).map(removing).map(number).batch(30))) == [list(range(23))]


def test_workers_fetch_indexed_ranges_themselves(cluster, bulky_indexed, s3, spool):
    pipe = samples(s3.upload(bulky_indexed))
    expected = list(fingerprints(samples(bulky_indexed)).batch(16))
    assert list(on_ray(fingerprints(pipe).batch(16))) == expected
    assert not list(spool.rglob("*.part"))
    size = sum(path.stat().st_size for path in bulky_indexed.glob("*.tar"))
    assert 0.99 < sum(request.size for request in s3.requests) / size < 1.01
    s3.requests.clear()
    few = pipe.filter(lambda sample: sample["__key__"].endswith("00")).map(number)
    assert list(on_ray(few)) == [0, 100, 200, 300]
    assert sum(request.size for request in s3.requests) / size < 0.02


def test_work_in_flight_is_bounded(cluster):
    taken = []
    pipe = sp.from_iterable(range(10**6)).compose(lambda items: (taken.append(n) or n for n in items))
    batches = iter(on_ray(pipe.map(lambda n: time.sleep(0.06) or n), 2))
    assert [next(batches) for _ in range(9)] == list(range(9))
    assert len(taken) <= 9 + 2 * 2


def test_what_cannot_travel_is_named(cluster):
    lock = threading.Lock()
    with pytest.raises(sp.WorkerError, match="cannot be sent to Ray"):
        list(on_ray(sp.from_iterable([1]).map(lambda n: lock)))
    with pytest.raises(sp.WorkerError, match="cannot run the graph: ModuleNotFoundError"):
        list(on_ray(sp.from_iterable([1]).map(Elsewhere())))
    with pytest.raises(sp.GraphError, match="task_options"):
        list(on_ray(sp.from_iterable([1]).map(str), task_options={"cpus": 1}))


class Elsewhere:
    __call__ = str

    def __reduce__(self):
        return __import__, ("only_on_the_trainer",)


def test_connecting_and_disconnecting():
    script = """
        import ray, shardpipes as sp, servers, support
        pipe = sp.from_iterable(range(9)).map(lambda n: -n)
        nowhere = sp.RayReadingService(1, address=f"127.0.0.1:{servers.free_port()}")
        print(support.until_error(sp.DataLoader2(pipe, None, nowhere), sp.WorkerError)[1])
        items = iter(sp.DataLoader2(pipe, None, sp.RayReadingService(1)))  # starts a local cluster
        print([next(items), next(items)])
        ray.shutdown()
        print(support.until_error(items, sp.WorkerError)[1])
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        output = run_script(script, env={"RAY_TMPDIR": folder})
    for expected in ("cannot be reached at '127.0.0.1:", "[0, -1]", "shut down in mid-pass"):
        assert expected in output


@pytest.mark.parametrize("extension", ["jsonl", "jsonl.gz", "parquet"])
def test_rows_travel_to_the_workers(cluster, tmp_path, extension):
    pipe = read(extension, numbered_files(tmp_path, extension, [20, 11]), interleave=2).detshuffle(5).batch(9)
    with on_ray(pipe, 1) as loader:
        assert list(loader) == list(pipe)
