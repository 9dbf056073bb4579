"""Settings that belong to the machine rather than to a graph, read from environment variables.

No setting changes the order of the samples.
"""

from __future__ import annotations

import math
import os
import re
import tempfile

from shardpipes._errors import GraphError


def byte_count(name: str, size: object) -> int:
    """Parse a number of bytes, or text such as `"500MB"` or `"2 GiB"`. `name` is for the error."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match:
        unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
        if count := int(float(match[1]) * unit):
            return count
    raise GraphError(f'{name} must be a number of bytes, or text such as "50GB", not {size!r}.')


def _env_size(name: str) -> int | None:
    return byte_count(name, os.environ[name]) if os.environ.get(name) else None


def _env_number(name: str, default: float, minimum: float) -> float:
    try:
        number = float(os.environ.get(name) or default)
    except ValueError:
        number = math.nan
    if not minimum <= number < math.inf:
        raise GraphError(f"{name} must be a number of at least {minimum}, not {os.environ[name]!r}.")
    return number


def timeout() -> float:
    """Return the seconds for which a request may make no progress before it counts as stalled."""
    return _env_number("SHARDPIPES_TIMEOUT", 30, 0.001)


def retries() -> int:
    return int(_env_number("SHARDPIPES_RETRIES", 8, 0))


def retries_are_set() -> bool:
    return bool(os.environ.get("SHARDPIPES_RETRIES"))


def outage_timeout() -> float:
    """Return the seconds for which a store that is expected to come back is retried."""
    return _env_number("SHARDPIPES_OUTAGE_TIMEOUT", 600, 0)


def largest_member() -> int:
    return _env_size("SHARDPIPES_MAX_MEMBER_SIZE") or 4 << 30


def spool_size() -> int | None:
    """Return the spool's budget in bytes, or `None` if the user has not set one."""
    return _env_size("SHARDPIPES_SPOOL_SIZE")


def spool_folder() -> str:
    """Return the folder of this user's spool."""
    parent = os.path.expanduser(os.environ.get("SHARDPIPES_SPOOL_DIR") or tempfile.gettempdir())
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    return os.path.abspath(os.path.join(parent, f"shardpipes-spool-{user_id}"))


def index_folder() -> str:
    """Return the folder in the user's cache directory where `index=True` keeps indexes."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(caches, "shardpipes", "indexes")
