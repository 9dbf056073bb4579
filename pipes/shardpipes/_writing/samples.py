"""Encoding a sample as tar members, in such a way that a reader finds the same sample again."""

from __future__ import annotations

import tarfile
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardpipes._codecs.encoding import encode
from shardpipes._errors import SampleError, summary
from shardpipes._formats.tar.headers import BLOCK
from shardpipes._formats.tar.member_names import first_dot, is_junk
from shardpipes._io import settings


class Member(NamedTuple):
    """One field of a sample, as the header and the unpadded data of a tar member."""

    field: str
    header: bytes
    data: bytes


class EncodedSample(NamedTuple):
    """A sample that is ready to be written to a tar."""

    key: str
    members: list[Member]

    @property
    def size(self) -> int:
        """The number of bytes that the sample takes in a tar, with headers and padding."""
        return sum(len(header) + len(data) + -len(data) % BLOCK for _, header, data in self.members)


def encoded(sample: Mapping[str, Any]) -> EncodedSample:
    """Check a sample and encode its fields in order of name, except those that start with `__`."""
    if not isinstance(sample, Mapping):
        raise SampleError(f"expected a sample (a dict), not {type(sample).__name__}.")
    key = sample.get("__key__")
    if not isinstance(key, str):
        raise SampleError(f'a sample needs a "__key__" that is text, and this one\'s is {key!r}.')
    fields = [field for field in sample if not str(field).startswith("__")]
    if not fields or len({str(field).lower() for field in fields}) < len(fields):
        raise SampleError(f"it needs at least one field, and their names must differ: {fields}.", key=key)
    return EncodedSample(key, [_member(key, field, sample[field]) for field in sorted(fields, key=str)])


def _member(key: str, field: str, value: Any) -> Member:
    name = f"{key}.{field}"
    bad_name = "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")) or is_junk(name)
    if bad_name or not field or first_dot(name) != (key, field):
        raise SampleError(
            f"{name!r} would not be read back as this key and field. A key is a relative path with no dot in "
            "its last part, and a field has no slash.",
            key=key,
        )
    try:
        data = encode(field, value)
        info = tarfile.TarInfo(name)  # by default it has no owner and a time of 0
        info.size = len(data)
        header = info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
    except Exception as error:
        raise SampleError(summary(error), key=key, field=field) from error
    if len(data) > settings.largest_member():
        raise SampleError(
            "it is larger than readers accept. See SHARDPIPES_MAX_MEMBER_SIZE.", key=key, field=field
        )
    return Member(field.lower(), header, data)
