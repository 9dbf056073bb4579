"""Finds the proxy that a request goes through.

If the environment names no proxy, urllib asks the operating system. On macOS that call can crash or hang a
forked process. So the parent asks before each fork, and the child finds the answer in its environment, where
botocore and the other clients also look first.
"""

from __future__ import annotations

import os
import sys
import urllib.request

_forked = False
_child_variables: dict[str, str] = {}


def proxy_for(scheme: str, host: str) -> str | None:
    """Return the URL of the proxy for a host, or `None` for a direct connection."""
    if _forked:
        proxy = urllib.request.getproxies_environment().get(scheme)
        bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    else:
        proxy, bypass = urllib.request.getproxies().get(scheme), urllib.request.proxy_bypass
    if not proxy or bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _look_up_before_fork() -> None:
    """In the parent, express the system's proxy settings as environment variables for the child."""
    global _child_variables
    if _forked or urllib.request.getproxies_environment():
        _child_variables = {}
        return
    variables = {f"{scheme}_proxy": proxy for scheme, proxy in urllib.request.getproxies().items()}
    if read_settings := getattr(urllib.request, "_get_proxy_settings", None):  # only macOS has this
        exceptions = [host.removeprefix("*.") for host in read_settings().get("exceptions", ())]
        # The value is never empty, because urllib asks the system unless some proxy variable is set.
        variables["no_proxy"] = ",".join(exceptions) or "localhost"
    _child_variables = variables


def _apply_after_fork() -> None:
    global _forked
    _forked = True
    os.environ.update(_child_variables)


if sys.platform != "win32":
    os.register_at_fork(before=_look_up_before_fork, after_in_child=_apply_after_fork)
