"""Calls fsspec with a deadline, replaces its clients when needed, and translates its errors."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from shardpipes._errors import ShardError
from shardpipes._io import settings
from shardpipes._io.remote import proxies  # noqa: F401 (importing it registers its fork hooks)
from shardpipes._io.remote.fsspec_errors import NoCredentials, translate_error
from shardpipes._io.remote.hosts import store_key
from shardpipes._io.remote.retries import Denied, Transient, keeping_secrets, retrying
from shardpipes._io.remote.stalls import run_with_timeout
from shardpipes._io.urls import Options, protocol

T = TypeVar("T")

_ONE_CALL_AT_A_TIME = ("ftp", "sftp", "ssh", "smb", "memory")
_CACHES = ("simplecache", "filecache", "blockcache")
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "created")

# The keys include the pid, because a forked child must neither use nor close its parent's connections.
_clients: dict[tuple[int, str, str], tuple[Any, contextlib.AbstractContextManager[Any]]] = {}
_creation_locks: dict[int, threading.Lock] = {}


def call(url: str, options: Options, action: Callable[[Any, str], T], *, timeouts: float = 1) -> T:
    """Return `action(filesystem, path)` for a URL, retrying after transient faults.

    Each attempt may take `timeouts` times the usual timeout.
    """
    return retrying(url, options, lambda: attempt(url, options, action, timeouts=timeouts))


def attempt(
    url: str, options: Options, action: Callable[[Any, str], T], *, timeouts: float = 1, fresh: bool = True
) -> T:
    """Call `action(filesystem, path)` without retrying transient faults. A refusal is tried once more.

    If `fresh` is false, the filesystem may use its cached listings, which cost some filesystems many
    requests.
    """
    try:
        return _attempt(url, options, action, timeouts, fresh)
    except Denied:  # the credentials may have expired, and a new client looks them up again
        return _attempt(url, options, action, timeouts, fresh)


def client(url: str, options: Options) -> Any:
    """Return the filesystem itself, for a caller that sets its own deadlines."""
    with keeping_secrets(url, options), _translating_errors(url, options):
        return _client(url, options)[0]


def forget_client(url: str, options: Options) -> None:
    """Drop the cached client of a store, so that the next call creates a new one."""
    _clients.pop(_key(url, options), None)


def version_of(info: Mapping[str, Any]) -> str | None:
    """Return the ETag, modification time or other version in the result of a filesystem's `info`."""
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)


def _attempt(url: str, options: Options, action: Callable[[Any, str], T], timeouts: float, fresh: bool) -> T:
    with _translating_errors(url, options):
        filesystem, lock = _client(url, options)

        def job() -> T:
            with lock:
                if fresh:
                    filesystem.invalidate_cache()
                return action(filesystem, filesystem._strip_protocol(url.rpartition("::")[2]))

        return run_with_timeout(settings.timeout() * timeouts, job)


@contextlib.contextmanager
def _translating_errors(url: str, options: Options) -> Iterator[None]:
    """Translate a filesystem's exceptions, and drop its client when a new one might do better."""
    try:
        yield
    except ShardError:
        raise
    except Transient:
        forget_client(url, options)
        raise
    except Exception as error:
        failure = translate_error(error, url, options)
        if isinstance(failure, Denied | NoCredentials):
            forget_client(url, options)
        raise failure from None


def _key(url: str, options: Options) -> tuple[int, str, str]:
    return os.getpid(), *store_key(url, options)


def _client(url: str, options: Options) -> tuple[Any, contextlib.AbstractContextManager[Any]]:
    """Return a store's filesystem and the lock to hold while calling it, creating both on first use."""
    key, name = _key(url, options), protocol(url)
    with _creation_locks.setdefault(os.getpid(), threading.Lock()):
        if (found := _clients.get(key)) is None:
            arguments = _client_arguments(name, options or {})
            for inner in name.split("::")[1:]:  # a chain's options are keyed by protocol
                arguments[inner] = _client_arguments(inner, arguments.get(inner, {}))
            filesystem = run_with_timeout(4 * settings.timeout(), lambda: _filesystem(url, arguments))
            needs_lock = "::" in name or name in _ONE_CALL_AT_A_TIME
            found = _clients[key] = filesystem, threading.Lock() if needs_lock else contextlib.nullcontext()
    return found


def _filesystem(url: str, arguments: dict[str, Any]) -> Any:
    import fsspec

    *outer, name = protocol(url).split("::")
    if name in ("gs", "gcs") and (kind := _gcs_without_grpc(fsspec.get_filesystem_class(name))):
        if not outer:
            return kind(**arguments)
        if len(outer) == 1 and outer[0] in _CACHES:
            inner, own = kind(**arguments.pop(name)), arguments.pop(outer[0], {})
            return fsspec.filesystem(outer[0], fs=inner, **arguments | own)
    return fsspec.url_to_fs(url, **arguments)[0]


def _gcs_without_grpc(registered: type) -> Any:
    """Return gcsfs's plain filesystem class, or `None` if the registered class should be used.

    The registered class may be one that asks for each bucket's layout over gRPC. gRPC does not survive a
    fork, and shards are listed before the planner is forked. Only zonal buckets need it, and their users ask
    for it with gcsfs's own environment variable.
    """
    if registered.__module__ != "gcsfs.extended_gcsfs" or "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" in os.environ:
        return None
    return importlib.import_module("gcsfs.core").GCSFileSystem


def _client_arguments(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments for a new client that does not come from fsspec's own cache of instances."""
    arguments = {"skip_instance_cache": True, **options}
    if name in ("s3", "s3a"):
        # botocore's own retries would multiply ours, and draw their pauses from the global generator.
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}
        arguments["config_kwargs"] = config | arguments.get("config_kwargs", {})
    return arguments
