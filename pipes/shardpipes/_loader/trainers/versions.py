"""Refusing a version of a trainer with which a run could be saved but not resumed."""

from __future__ import annotations

from types import ModuleType


def require_version(package: ModuleType, oldest: str, *, needed_by: str) -> None:
    """Raise an `ImportError` if the package is older than the version `oldest`."""
    from packaging.version import Version  # every trainer depends on it, but shardpipes does not

    name = package.__name__.partition(".")[0]
    # Comparing the releases alone admits development builds of the oldest version.
    if Version(package.__version__).release < Version(oldest).release:
        raise ImportError(
            f"{needed_by} needs {name} {oldest} or later to resume exactly, and {package.__version__} is "
            f"installed. Upgrade it with: pip install '{name}>={oldest}'"
        )
