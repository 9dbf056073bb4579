"""Saying what a file seems to be, for the error when it is not of the format that was expected."""

from __future__ import annotations

import re

LFS_POINTER = b"version https://git-lfs"
_SIGNATURES = {
    LFS_POINTER: "a Git LFS pointer. Run `git lfs pull`",
    rb"\s*<(!doctype html|html|head|body)": "an HTML page, perhaps an error or a login page. Check the URL",
    rb"\s*<(\?xml|error)": "an XML document, perhaps a store's error page. Check the URL and the credentials",
    rb"\s*[{\[]\s*[\"{]": "JSON. Check the URL and the pattern, or read it with load_jsonl",
    rb"PK\x03\x04": "a zip file",
    rb"\x1f\x8b\x08": "gzip data, so it has been compressed twice",
    rb"PAR1": "a Parquet file. Check that the pattern matches only shards, or read it with load_parquet",
    rb"\xff\xd8\xff|\x89PNG": "an image. `shardpipes pack` makes shards of files",
}


def resemblance(start: bytes) -> str | None:
    """Return what a file that starts with these bytes looks like, with advice, if it is anything known."""
    for pattern, kind in _SIGNATURES.items():
        if re.match(pattern, start.removeprefix(b"\xef\xbb\xbf"), re.IGNORECASE):
            code = re.search(rb"<(?:Code|title)>([\w .:-]{1,60})</", start)
            return f"{kind}. It says {code[1].decode()!r}." if code else f"{kind}."
    return None
