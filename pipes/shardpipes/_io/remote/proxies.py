"""Which proxy a request goes through.

Where the environment names no proxy, urllib asks the operating system. On macOS that question can crash or
hang a forked process. So the parent asks before each fork, and the child finds the answer in its
environment, where botocore and the other clients look first too.
"""

from __future__ import annotations

import os
import sys
import urllib.request

_forked = False
_for_children: dict[str, str] = {}


def proxy_for(scheme: str, host: str) -> str | None:
    if _forked:
        proxy = urllib.request.getproxies_environment().get(scheme)
        bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    else:
        proxy, bypass = urllib.request.getproxies().get(scheme), urllib.request.proxy_bypass
    if not proxy or bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _ask_the_system() -> None:
    global _for_children
    if _forked or urllib.request.getproxies_environment():
        _for_children = {}
        return
    variables = {f"{scheme}_proxy": proxy for scheme, proxy in urllib.request.getproxies().items()}
    if read_settings := getattr(urllib.request, "_get_proxy_settings", None):  # only macOS has this
        exceptions = [host.removeprefix("*.") for host in read_settings().get("exceptions", ())]
        # Never empty, since any proxy variable keeps urllib from asking the system.
        variables["no_proxy"] = ",".join(exceptions) or "localhost"
    _for_children = variables


def _use_the_answer() -> None:
    global _forked
    _forked = True
    os.environ.update(_for_children)


if sys.platform != "win32":
    os.register_at_fork(before=_ask_the_system, after_in_child=_use_the_answer)
