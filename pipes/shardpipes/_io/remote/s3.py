"""Reads objects from S3 through signed URLs.

s3fs finds the credentials and signs, and plain HTTP moves the bytes, which takes 40% of the CPU time of
reading through s3fs.
"""

from __future__ import annotations

import copy
import math
import re
import time
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

from shardpipes._io.remote import filesystems
from shardpipes._io.remote.fsspec_errors import EXPIRED_CODES, NoCredentials
from shardpipes._io.remote.generic import FsspecSource
from shardpipes._io.remote.hosts import StoreKey, has_worked, store_key
from shardpipes._io.remote.http import Address, HttpSource, Response
from shardpipes._io.remote.retries import Denied, retrying
from shardpipes._io.remote.source import Chunks, Source, Stat
from shardpipes._io.urls import Options

T = TypeVar("T")

_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "client_kwargs"}
_CLIENT_OPTIONS = {"endpoint_url", "region_name", "aws_access_key_id", "aws_secret_access_key"}
_SIGNATURE_SECONDS = 300  # botocore renews credentials at least ten minutes before they expire

_THROUGH_S3FS = "is read through s3fs, with two requests for every 4 MiB, since"

_regions: dict[StoreKey, str] = {}
"""The regions of buckets that are not where the user's settings say."""
_fallback_reasons: dict[StoreKey, str] = {}
"""The reason for each bucket that s3fs can read but a signed URL cannot, for example by policy."""


def supports_options(options: Options) -> bool:
    """Whether `S3Source` can honour these options.

    Other options, such as proxies and certificates, concern the connection, so s3fs must make that
    connection.
    """
    options = options or {}
    return set(options) <= _OPTIONS and set(options.get("client_kwargs") or ()) <= _CLIENT_OPTIONS


class S3fsSource(FsspecSource):
    """An S3 object that is read through s3fs, because its options cannot be applied to a signed URL."""

    def try_read(self, start: int, stop: int | None) -> Chunks:
        self.note_fallback(f"{_THROUGH_S3FS} its storage_options cannot be applied to a signed URL.")
        return super().try_read(start, stop)


class S3Source(HttpSource, FsspecSource):
    """An S3 object that is read through a signed URL, or through s3fs if the bucket refuses signed URLs."""

    ca_bundle_variable = "AWS_CA_BUNDLE"
    _signed_url = ""
    _signed_until = 0.0

    @property
    def is_portable(self) -> bool:
        return store_key(self.url, self.options) not in _fallback_reasons

    def address(self) -> Address:
        if time.monotonic() >= self._signed_until:
            self._signed_url = filesystems.attempt(self.url, self._signing_options(), _sign)
            self._signed_until = time.monotonic() + _SIGNATURE_SECONDS
        return self._signed_url, {}

    def is_redirect(self, response: Response) -> bool:
        """Do not follow a redirect to another region, because a signature is valid for only one host."""
        return super().is_redirect(response) and "x-amz-bucket-region" not in response.headers

    def for_another_machine(self) -> Source:
        """Return a copy that holds a signed URL, so that the other machine needs no credentials."""
        retrying(self.url, self.options, self.address, self.cancel)
        clone = copy.copy(self)
        # The other machine's clock may differ, so the copy signs again only when it is refused.
        clone._signed_until = math.inf
        return clone

    def try_stat(self) -> Stat:
        return self._with_fallback(lambda base: base.try_stat(self))

    def try_read(self, start: int, stop: int | None) -> Chunks:
        def begin(base: type[HttpSource | FsspecSource]) -> tuple[bytes, Chunks]:
            chunks = base.try_read(self, start, stop)
            return next(chunks, b""), chunks

        first, rest = self._with_fallback(begin)
        try:
            yield from filter(None, chain([first], rest))
        finally:
            rest.close()

    def _with_fallback(self, request: Callable[[type[HttpSource | FsspecSource]], T]) -> T:
        """Call `request(HttpSource)`, and fall back to `request(FsspecSource)` if signed URLs are refused.

        Before it falls back, it signs again for the region that S3 names, and then with new credentials.
        """
        store = store_key(self.url, self.options)
        reason = _fallback_reasons.get(store)
        refusals, redirected = 0, False
        while reason is None:
            try:
                return request(HttpSource)
            except Denied as refusal:
                self._signed_until = 0
                if not redirected and refusal.region and self._is_another_region(refusal.region):
                    _regions[store], redirected = refusal.region, True
                    continue
                # The credentials may have expired, and a new client looks them up again.
                filesystems.forget_client(self.url, self._signing_options())
                if (refusals := refusals + 1) < 2:
                    continue
                if refusal.code in EXPIRED_CODES and has_worked(self.url, self.options):
                    raise NoCredentials(refusal.code) from None
                reason = f"it refuses signed URLs ({refusal.code or 'with no error code'})."
        result = request(FsspecSource)
        _fallback_reasons[store] = reason
        self.note_fallback(f"{_THROUGH_S3FS} {reason}")
        return result

    def _is_another_region(self, region: str) -> bool:
        """Whether `region` is a valid name that differs from the region which the URL was signed for.

        S3 may name the bucket's region in any refusal, even when the region was right.
        """
        return bool(re.fullmatch(r"[a-zA-Z0-9-]{1,63}", region)) and f"%2F{region}%2F" not in self._signed_url

    def _signing_options(self) -> Options:
        """Return the user's options, with the bucket's real region if S3 has named another one."""
        if (region := _regions.get(store_key(self.url, self.options))) is None:
            return self.options
        options = self.options or {}
        return {**options, "client_kwargs": {**(options.get("client_kwargs") or {}), "region_name": region}}


def _sign(s3: Any, path: str) -> str:
    s3.s3.meta.events.register("choose-signer.s3.GetObject", _choose_signer, unique_id="shardpipes")
    return str(s3.url(path))


def _choose_signer(signature_version: object, **details: object) -> str | None:
    """Make botocore sign URLs with signature version 4.

    In the older regions it would use version 2, which newer buckets refuse. Its setting `signature_version`
    is no help, because that applies to every request, and S3 Express has a scheme of its own.
    """
    return "s3v4-query" if signature_version in ("s3-query", "v4-query", "s3v4-query") else None
