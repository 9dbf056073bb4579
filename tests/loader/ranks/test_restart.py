"""Two torchrun agents on one machine, whose store outlives the attempts at a job."""

import contextlib
import json
import subprocess

from servers import free_port
from support import FORKING_TORCHRUN, ROOT, eventually, job_environment, numbered_shards


@contextlib.contextmanager
def agent(port, data, out, node):
    line = [
        *FORKING_TORCHRUN,
        *("--nnodes", 2, "--nproc-per-node", 1, "--max-restarts", 2, "--local-addr", "127.0.0.1"),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-id", "job"),
        *("--rdzv-conf", f"is_host={node == 'failing'}"),
        *(ROOT / "tests/loader/ranks/restarted_job.py", data, out, node),
    ]
    with subprocess.Popen(list(map(str, line)), env=job_environment()) as process:
        try:
            yield process
        finally:
            process.terminate()  # the agent ends its rank


def test_restarted_ranks_find_each_other_and_ignore_earlier_attempts(tmp_path):
    data, port = numbered_shards(tmp_path / "data", [3] * 7), free_port()
    with agent(port, data, tmp_path, "failing") as failing, agent(port, data, tmp_path, "other") as other:
        eventually(lambda: failing.poll() or other.poll() or failing.poll() == other.poll() == 0)
        assert [failing.returncode, other.returncode] == [0, 0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert sorted([first["restarts"], second["restarts"]]) == [0, 2]
    assert second["steps"] == [[n, False] for n in (3, 9, 15)]
    assert [is_padding for _, is_padding in first["steps"]] == [True] * 3
