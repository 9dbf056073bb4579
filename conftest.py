"""Set-up for the tests and for the examples in docstrings."""

import pytest
from hypothesis import HealthCheck, settings

import shardpipes

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _sp_in_docstrings(doctest_namespace):
    doctest_namespace["sp"] = shardpipes
