"""Set-up for the tests and for the examples in docstrings."""

import gc
import os
import socket

import pytest
from hypothesis import HealthCheck, settings

import shardpipes

# Ray reads these when it is imported, which collecting the docstrings' examples does before any fixture.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # loopback only
os.environ["GCSFS_NO_TELEMETRY"] = "1"  # or gcsfs may ask the cloud's metadata address, even when anonymous
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer that is built

LONGEST_FILES = {
    "test_doc_examples.py",
    "test_examples.py",
    "test_language_models.py",
    "test_notebooks.py",
    "test_random_graphs.py",
    "test_torchrun.py",
    "test_trainers.py",
    "test_trl.py",
}

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Begin with the files that take minutes, so that none of them runs alone at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_collection_finish():
    """Spare every later garbage collection a walk through torch, Ray and the trainers."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _sp_in_docstrings(doctest_namespace):
    doctest_namespace["sp"] = shardpipes


@pytest.fixture(autouse=True, scope="session")
def _stay_on_this_machine(tmp_path_factory):
    """No test sees the user's credentials or caches, or asks any address but 127.0.0.1."""
    from servers import aws_environment

    with pytest.MonkeyPatch.context() as patch, socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_", "S3FS_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in aws_environment(f"http://127.0.0.1:{unanswered.getsockname()[1]}").items():
            patch.setenv(name, value)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))
        patch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
        # Without this file Ray asks cloud metadata addresses what it runs on, even with statistics off.
        home = tmp_path_factory.mktemp("home")
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        patch.setenv("HOME", str(home))
        patch.delenv("RAY_ADDRESS", raising=False)
        yield
