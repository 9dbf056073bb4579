"""Translates the exceptions of fsspec's filesystems into the library's errors."""

from __future__ import annotations

import errno
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardpipes._errors import ShardError, summary
from shardpipes._io.remote import hosts
from shardpipes._io.remote.rate_limits import requested_wait
from shardpipes._io.remote.retries import Denied, Missing, Transient, changed, is_transient_status
from shardpipes._io.urls import Options, is_http

EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")

_PERMANENT = ImportError | ValueError | TypeError | NotImplementedError | IsADirectoryError | FileExistsError


class NoCredentials(Transient):
    """Credentials are missing or have expired, as they may for a moment while they are being renewed."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"there are no valid credentials ({cause}). Check the credentials and storage_options."
        )


class _Response(NamedTuple):
    """The HTTP response behind an exception. Its status is 0 if there was none."""

    status: int = 0
    headers: Mapping[str, str] = {}
    code: str | None = None


def translate_error(error: BaseException, url: str, options: Options) -> Exception:
    """Return the error to raise for a filesystem's exception. One that is not recognised is `Transient`."""
    response = _response_behind(error)
    if isinstance(error, FileNotFoundError):
        # The filesystems for HTTP and the Hugging Face Hub raise this for other failures too.
        if error.__cause__ is None or not (response.status or is_http(url)):
            return Missing("there is no such object.", url=url)
        error = error.__cause__
    text = " ".join(summary(error).split())  # some clients write several lines
    name, error_number = type(error).__name__, getattr(error, "errno", None)
    if response.status in (404, 410):
        return Missing("there is no such object.", url=url)
    if response.status == 416:  # the object has become shorter than the range
        return changed()
    if is_transient_status(response.status):
        return Transient(text, wait=requested_wait(response.status, response.headers))
    # A profile that is missing or a token that has expired is a mistake, unless the store has worked before.
    lapsed = name == "ProfileNotFound" or response.code in EXPIRED_CODES
    if re.search("Credential|Token(Load|Retrieval)", name) or (lapsed and hosts.has_worked(url, options)):
        return NoCredentials(text)
    if _is_refusal(error, response.status):
        return Denied(f"the store refuses ({text}). Check the credentials and storage_options.", url=url)
    if (
        isinstance(error, _PERMANENT)
        or name in ("ParamValidationError", "ProfileNotFound")
        or error_number == errno.ENOSPC
    ):
        return ShardError(text, url=url)
    return Transient(text)


def _is_refusal(error: BaseException, status: int) -> bool:
    """Whether an exception means that the store rejected the credentials or the request."""
    if not isinstance(error, OSError):
        return 400 <= status < 500
    return (
        status in (401, 403)
        or isinstance(error, PermissionError)
        or error.errno == errno.EINVAL
        or str(error).startswith("Forbidden")  # this is all that gcsfs keeps of a 403
    )


def _response_behind(error: BaseException) -> _Response:
    """Find the HTTP response in an exception or its cause, wherever the store's client keeps it."""
    for cause in filter(None, [error, error.__cause__]):
        response: Any = getattr(cause, "response", None)
        if isinstance(response, Mapping):  # botocore
            details, code = response.get("ResponseMetadata", {}), response.get("Error", {}).get("Code")
            return _Response(details.get("HTTPStatusCode", 0), details.get("HTTPHeaders", {}), code)
        # These are where Azure's and the Hub's clients, aiohttp and gcsfs keep the status, in that order.
        for holder, attribute in (response, "status_code"), (cause, "status"), (cause, "code"):
            if isinstance(status := getattr(holder, attribute, None), int) and 400 <= status < 600:
                return _Response(status, getattr(holder, "headers", None) or {})
    return _Response()
