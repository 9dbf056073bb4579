"""Calls to fsspec, with a deadline, with fresh clients when needed, and with errors that hold no secret."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from shardpipes._errors import ShardError, redact, summary
from shardpipes._storage import settings
from shardpipes._storage.remote.retrying import Denied, Missing, Transient, retried, within
from shardpipes._storage.urls import Options, protocol

T = TypeVar("T")

_ONE_CALL_AT_A_TIME = ("ftp", "sftp", "ssh", "smb", "memory")
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "created")

# By pid: a fork must neither use nor close its parent's connections.
_clients: dict[tuple[int, str, str], tuple[Any, contextlib.AbstractContextManager[Any]]] = {}
_making: dict[int, threading.Lock] = {}


def call(url: str, options: Options, action: Callable[[Any, str], T], *, timeouts: float = 1) -> T:
    """`action(filesystem, path)`, tried again after faults."""
    return retried(url, lambda: attempt(url, options, action, timeouts=timeouts))


def attempt(
    url: str, options: Options, action: Callable[[Any, str], T], *, timeouts: float = 1, fresh: bool = True
) -> T:
    """Without `fresh` the filesystem may use the listings that it has, which some take many requests for."""
    try:
        return _attempt(url, options, action, timeouts, fresh)
    except Denied:  # the credentials may have expired, and a new client looks them up again
        return _attempt(url, options, action, timeouts, fresh)


def forget_client(url: str, options: Options) -> None:
    _clients.pop(_key(url, options), None)


def version_of(info: Mapping[str, Any]) -> str | None:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)


def _attempt(url: str, options: Options, action: Callable[[Any, str], T], timeouts: float, fresh: bool) -> T:
    try:
        filesystem, turn = _client(url, options)

        def job() -> T:
            with turn:
                if fresh:
                    filesystem.invalidate_cache()
                return action(filesystem, filesystem._strip_protocol(url.rpartition("::")[2]))

        return within(settings.timeout() * timeouts, job)
    except ShardError:
        raise
    except Transient:
        forget_client(url, options)
        raise
    except Exception as error:
        failure = _translated(error, url, options)
    if isinstance(failure, Denied):
        forget_client(url, options)
    raise failure from None  # the original may quote a signed URL


def _key(url: str, options: Options) -> tuple[int, str, str]:
    endpoint = os.environ.get("AWS_ENDPOINT_URL")  # a notebook may correct it after a first try
    return os.getpid(), "/".join(url.split("/", 3)[:3]), repr((options, endpoint))


def _client(url: str, options: Options) -> tuple[Any, contextlib.AbstractContextManager[Any]]:
    import fsspec

    key, name = _key(url, options), protocol(url)
    with _making.setdefault(os.getpid(), threading.Lock()):
        if (client := _clients.get(key)) is None:
            arguments = _fresh(name, options or {})
            for inner in name.split("::")[1:]:  # a chain's options go by protocol
                arguments[inner] = _fresh(inner, arguments.get(inner, {}))
            filesystem, _ = within(4 * settings.timeout(), lambda: fsspec.url_to_fs(url, **arguments))
            alone = "::" in name or name in _ONE_CALL_AT_A_TIME
            client = _clients[key] = filesystem, threading.Lock() if alone else contextlib.nullcontext()
    return client


def _fresh(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for a client that does not come from fsspec's own cache."""
    arguments = {"skip_instance_cache": True, **options}
    if name in ("s3", "s3a"):
        # botocore's own retries would multiply ours, and draw their pauses from the global generator.
        config = {
            "retries": {"total_max_attempts": 1},
            "signature_version": "s3v4",
            "max_pool_connections": 32,
        }
        arguments["config_kwargs"] = config | arguments.get("config_kwargs", {})
    return arguments


def _translated(error: Exception, url: str, options: Options) -> Exception:
    text = redact(summary(error))
    for secret in _secrets(options or {}):
        text = text.replace(secret, "***")
    number = getattr(error, "errno", None)
    if isinstance(error, FileNotFoundError):
        return Missing("there is no such object.", url=url)
    if isinstance(error, PermissionError) or number == errno.EINVAL or "Credential" in type(error).__name__:
        return Denied(f"the store refuses ({text}). Check the credentials and storage_options.", url=url)
    lasting = ImportError | ValueError | TypeError | NotImplementedError | IsADirectoryError | FileExistsError
    mistyped = type(error).__name__ in ("ParamValidationError", "ProfileNotFound")
    if isinstance(error, lasting) or mistyped or number == errno.ENOSPC:
        return ShardError(text, url=url)
    return Transient(text)


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif (
            isinstance(value, str)
            and len(value) > 5
            and re.search("(?i)key|secret|token|pass|auth|conn", name)
        ):
            yield value
