"""Reads from a response's headers how long the server asks a client to wait."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping


def requested_wait(status: int, headers: Mapping[str, str]) -> float | None:
    """Return the seconds in `Retry-After`, or else those until an exhausted rate limit resets, or `None`."""
    import urllib3  # local reading need not wait for this import

    values = {name.lower(): value for name, value in headers.items()}
    with contextlib.suppress(KeyError, ValueError, urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(values["retry-after"])
    # The Hugging Face Hub sends `RateLimit: "resolvers";r=0;t=55`, with the requests and the seconds that
    # remain. A server may list several limits, and may send them with failures that have another cause.
    limits = values.get("ratelimit", "")
    used_up = [limit for limit in limits.split(",") if re.search(r";\s*r\s*=\s*0\b", limit)]
    resets = re.findall(r";\s*t\s*=\s*(\d+)", ",".join(used_up))
    if not resets and status == 429:  # try the headers of earlier drafts of the RateLimit standard
        resets = re.findall(r"\breset=(\d+)", limits) or re.findall(r"\d+", values.get("ratelimit-reset", ""))
    return max(map(float, resets), default=None)
