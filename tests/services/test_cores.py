import json
import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import threadpoolctl
import torch

import shardpipes as sp
from support import epochs, run_script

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
