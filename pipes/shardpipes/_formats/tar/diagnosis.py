"""Error messages that say what a file seems to be, when it is not the tar that was expected."""

from __future__ import annotations

import re

from shardpipes._errors import redact
from shardpipes._formats.signatures import resemblance

TAR_SUFFIX = r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)"

MAGIC_OFFSET = 257
_STDERR_ADVICE = "A command's progress or log text must go to standard error; try its --quiet option."
# A line in a list of shards is a command, a URL, or the name of a tar with an optional count of samples.
_LIST_ENTRY = re.compile(rf"""(?i)pipe:.+|[\w:+]+://\S+|.+{TAR_SUFFIX}["']?([\s,]+\d*)?""".encode())


def describe_non_tar(start: bytes) -> str:
    """Return the error message for a file that starts with these bytes and not with a tar header."""
    if not start:
        return "it is empty (zero bytes), not a tar."
    if problem := describe_shard_list(start):
        return problem
    if (kind := resemblance(start)) is not None:
        return f"it is not a tar, but looks like {kind}"
    if _is_text(start[:20]):
        line = redact(start[:200].decode(errors="replace"))[:60]
        advice = f"To read lines of text, use load_lines. {_STDERR_ADVICE}"
        return f"it is not a tar, but starts with the text {line!r}. {advice}"
    return f"it is not a tar: it starts with {start[:60]!r}."


def describe_shard_list(start: bytes) -> str | None:
    """Return an error message if these bytes start a text file that lists shards, or else `None`."""
    if bytes(4) in start:  # every tar header has four zero bytes in a row, and no text does
        return None
    # Without its zero bytes and its byte order mark, UTF-16 is near enough to ASCII to be matched.
    text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    lines = [line for line in map(bytes.strip, text.splitlines()) if line and not line.startswith(b"#")]
    entries = sum(bool(_LIST_ENTRY.fullmatch(line)) for line in lines)
    if not entries or 2 * entries < len(lines):  # there may be a heading, and the last line may be cut short
        return None
    encoding = "utf-16" if b"\0" in start else "utf-8-sig"
    return (
        "it is not a tar, but looks like a list of shards. Pass the names in it instead, for example: "
        f"lines = Path(file).read_text({encoding!r}).splitlines(); "
        "shards = sp.list_shards([line.strip() for line in lines if line.strip() and line[0] != '#'])"
    )


def mixed_bytes_hint(data: bytes) -> str:
    """Return a sentence to add to the error for a bad header, if text seems to be mixed into the tar.

    `data` starts where the header should be. The result is empty if there is no sign of inserted bytes.
    """
    shifted = data.find(b"ustar", MAGIC_OFFSET) - MAGIC_OFFSET
    if shifted > 0 and shifted % 512:
        return f" It looks as if other bytes have been mixed into the tar. {_STDERR_ADVICE}"
    if len(data.strip(b"\0")) > 8 and _is_text(data.strip(b"\0")[:200]):
        return f" Text stands in its place. {_STDERR_ADVICE}"
    return ""


def _is_text(data: bytes) -> bool:
    return data.isascii() and not re.search(rb"[\x00-\x07\x0e-\x1a]", data)
