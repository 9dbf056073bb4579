import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import threadpoolctl
import torch

import shardpipes as sp
from support import ROOT, epochs, run_script

CPUS = sorted(getattr(os, "sched_getaffinity", lambda pid: [])(0))
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs, and affinity")

SCRIPT = """
    import json, os, sys
    os.sched_setaffinity(0, json.loads(sys.argv[1]))  # as taskset does
    import torch, shardpipes as sp, support
    cpus = lambda: sorted(os.sched_getaffinity(0))
    pipe = sp.from_iterable(range(40)).map(lambda n: {"__key__": str(n), "json": cpus()})
    services = {
        "fork": sp.MultiProcessingReadingService(2),
        "spawn": sp.MultiProcessingReadingService(2, "spawn"),
        "threads": sp.ThreadedReadingService(2),
        "inherit": sp.MultiProcessingReadingService(2, affinity="inherit"),
    }
    found = {name: list(sp.DataLoader2(pipe, reading_service=service)) for name, service in services.items()}
    found["save"] = support.samples(pipe.save(sys.argv[2] + "/%d.tar")).decode()
    found = {name: sorted({tuple(sample["json"]) for sample in samples}) for name, samples in found.items()}
    auto = sp.MultiProcessingReadingService("auto").num_workers
    print(json.dumps({**found, "main": [sorted(os.sched_getaffinity(0))], "auto": auto}))
"""


@pytest.mark.parametrize("launched", [CPUS[:2], CPUS[1:2]], ids=["two CPUs", "taskset to one"])
def test_workers_get_the_launchs_cpus_when_openmp_has_pinned_the_trainer(tmp_path, launched):
    found = json.loads(run_script(SCRIPT, launched, tmp_path, env={"OMP_PROC_BIND": "true"}))
    assert found.pop("auto") == len(launched)
    assert found.pop("main") == found.pop("inherit") == [launched[:1]]
    assert found == dict.fromkeys(["fork", "spawn", "threads", "save"], [launched])  # noqa: RUF024


def cpus_of_workers(workers, **options):
    pipe = sp.from_iterable(range(40)).map(lambda _: tuple(sorted(os.sched_getaffinity(0))))
    with sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(workers, **options)) as loader:
        return set(loader)


def test_spread_and_a_list(monkeypatch):
    assert cpus_of_workers(2, affinity="spread") == {(CPUS[0],), (CPUS[1],)}
    assert cpus_of_workers(2, affinity=[CPUS[1]]) == {(CPUS[1],)}
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert cpus_of_workers(1, affinity="spread") == {(CPUS[1],)}
    for wrong in ([CPUS[-1] + 1], "all", []):
        with pytest.raises(sp.GraphError, match="affinity must be"):
            sp.MultiProcessingReadingService(2, affinity=wrong)


def test_auto_shares_the_cores_among_local_ranks(monkeypatch):
    alone = sp.MultiProcessingReadingService("auto").num_workers
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert sp.MultiProcessingReadingService("auto").num_workers == max(1, alone // 2)


@pytest.fixture
def two_cpus():
    os.sched_setaffinity(0, CPUS[:2])
    yield
    os.sched_setaffinity(0, CPUS)


@pytest.fixture
def no_quota(monkeypatch, tmp_path):
    """For tests that imitate a larger machine than the one that they run on."""
    monkeypatch.setattr("shardpipes._exec.cores._CGROUPS", tmp_path)


SRUN = {"SLURM_STEP_TASKS_PER_NODE": "1(x3),2", "SLURM_NODEID": "3", "SLURM_CPUS_ON_NODE": "2"}
SECOND_OF_TWO = {
    "srun": SRUN | {"SLURM_LOCALID": "1"},
    "Open MPI": {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"},
    "MPICH": {"MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"},
    "MVAPICH": {"MV2_COMM_WORLD_LOCAL_SIZE": "2", "MV2_COMM_WORLD_LOCAL_RANK": "1"},
    "torchrun inside srun": SRUN | {"SLURM_NODEID": "0", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"},
    "mpirun inside srun": SRUN | {"SLURM_NODEID": "0", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"},
    "any launcher on loopback": {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"},
}
ALONE = {
    "srun, on a node with one task": SRUN | {"SLURM_NODEID": "2"},
    "a batch script with no srun": {"SLURM_TASKS_PER_NODE": "2", "SLURM_NTASKS_PER_NODE": "2"},
    "srun, which has bound each task": SRUN | {"SLURM_CPUS_ON_NODE": "4"},
}


@pytest.mark.usefixtures("two_cpus")
@pytest.mark.parametrize("launcher", SECOND_OF_TWO)
def test_auto_and_spread_follow_the_launcher_even_if_the_service_is_older(launcher, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: CPUS[1] + 1)
    processes, threads = (
        sp.MultiProcessingReadingService("auto", affinity="spread"),
        sp.ThreadedReadingService(),
    )
    for name, value in SECOND_OF_TWO[launcher].items():
        monkeypatch.setenv(name, value)
    assert (processes.num_workers, threads.num_workers) == (1, 1)
    pipe = sp.from_iterable(range(40)).map(lambda _: tuple(os.sched_getaffinity(0)))
    with sp.DataLoader2(pipe, reading_service=processes) as loader:
        assert set(loader) == {(CPUS[1],)}


@pytest.mark.usefixtures("two_cpus", "no_quota")
@pytest.mark.parametrize("launcher", ALONE)
def test_auto_does_not_divide_cores_that_are_this_ranks_alone(launcher, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    for name, value in ALONE[launcher].items():
        monkeypatch.setenv(name, value)
    assert sp.MultiProcessingReadingService("auto").num_workers == 2


@pytest.mark.usefixtures("no_quota")
def test_auto_does_not_divide_the_cores_to_which_mpirun_has_bound_a_rank(monkeypatch):
    """The machine is imitated: it has 16 CPUs, and each thread has an affinity of its own."""
    affinities = {threading.get_ident(): {4, 5, 6, 7}}
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: affinities[threading.get_ident()])
    monkeypatch.setattr(
        os, "sched_setaffinity", lambda _, cpus: affinities.update({threading.get_ident(): cpus})
    )
    found = {}
    for ranks in (2, 4, 8):
        monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", str(ranks))
        found[ranks] = sp.MultiProcessingReadingService("auto").num_workers
    assert found == {2: 4, 4: 4, 8: 2}


def test_auto_and_spread_under_lightnings_own_launchers(tmp_path):
    script = ROOT / "tests/compat/jobs/with_lightning_launcher.py"
    output = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert sorted(map(json.loads, output.splitlines())) == [
        [strategy, rank, 1, [CPUS[rank]]] for strategy in ("ddp", "ddp_fork") for rank in range(2)
    ]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_libraries_in_workers_run_one_thread(context):
    def threads(_):
        np.ones((9, 9)) @ np.ones((9, 9))
        return {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}

    assert epochs(sp.from_iterable([0]).map(threads), 1, 1, context) == [[{1}]]


def in_a_container(setup, code):
    """Run Python with mounts of its own, which `setup` makes."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*unshare, setup], check=False).returncode:
        pytest.skip("needs user namespaces")
    line = [
        *unshare,
        f'{setup} && exec "$@"',
        "sh",
        sys.executable,
        "-W",
        "error",
        "-c",
        textwrap.dedent(code),
    ]
    return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.skipif(not os.path.exists("/sys/fs/cgroup"), reason="needs cgroups")
def test_auto_keeps_to_a_cgroups_quota():
    setup = """mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && echo 50000 100000 > cpu.max &&
        for name in cpu cpu,cpuacct; do
            mkdir $name && echo 50000 > $name/cpu.cfs_quota_us && echo 100000 > $name/cpu.cfs_period_us
        done"""
    code = 'import shardpipes as sp; print(sp.MultiProcessingReadingService("auto").num_workers)'
    assert in_a_container(setup, code) == "1\n"


def test_a_small_dev_shm_is_no_obstacle():
    code = """
        import torch, shardpipes as sp
        pipe = sp.from_iterable(range(64)).map(lambda n: torch.full((1 << 20,), n)).batch(16).collate()
        kept = list(sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(2)))
        print(sum(batch.nbytes for batch in kept) >> 20, [int(batch[-1, -1]) for batch in kept])
    """
    assert in_a_container("mount -t tmpfs -o size=64m none /dev/shm", code) == "512 [15, 31, 47, 63]\n"
