"""Imitations of the Hugging Face Hub, Google Cloud Storage and Azure Blob Storage, for their real clients.

Each serves a folder, and answers only the requests that listing and reading make.
"""

import json
import socket
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit
from xml.sax.saxutils import escape

from servers import WebServer

DATE = "Wed, 01 Jan 2025 00:00:00 GMT"


def allow_only_loopback(monkeypatch):
    """These clients know their real services' addresses, so make sure that a mistake cannot reach one."""
    look_up, connect = socket.getaddrinfo, socket.socket.connect

    def guarded_look_up(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    def guarded_connect(self, address):
        assert not isinstance(address, tuple) or address[0] == "127.0.0.1"
        return connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", guarded_look_up)
    monkeypatch.setattr(socket.socket, "connect", guarded_connect)


def _path_and_query(handler):
    parts = urlsplit(handler.path)
    return unquote(parts.path), dict(parse_qsl(parts.query))


def _json(value):
    return 200, {"content-type": "application/json"}, json.dumps(value).encode()


def _listing(folder, query):
    """The files and the common prefixes under a prefix, as object stores list them."""
    prefix, files, prefixes = query.get("prefix", ""), [], set()
    for name in sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()):
        start, slash, _ = name.removeprefix(prefix).partition("/")
        if name.startswith(prefix) and slash and query.get("delimiter"):
            prefixes.add(f"{prefix}{start}/")
        elif name.startswith(prefix):
            files.append(name)
    return files, sorted(prefixes)


def _refuse_another_range(request):
    signed = dict(parse_qsl(urlsplit(request.target).query)).get("range")
    return 403 if signed and signed != request.headers["Range"] else None


class MockHub(WebServer):
    """The gated dataset `team/set`. Anyone may list it, and `token` gets redirects to `downloads`.

    A redirect is signed for the range with which it was asked for, if there was one.
    """

    token = "hf_dummy_token_for_tests"

    def __init__(self, folder, downloads):
        super().__init__(folder)
        self.downloads = downloads
        downloads.fault = _refuse_another_range

    def answer(self, handler):
        path, _ = _path_and_query(handler)
        if path.startswith("/datasets/team/set/resolve/main/"):
            name = path.partition("/main/")[2]
            if handler.headers["Authorization"] != f"Bearer {self.token}":
                return 401, {"X-Error-Code": "GatedRepo"}, b""
            if (self.folder / name).is_file():
                query = urlencode({"Signature": "hunter2", "range": handler.headers.get("Range", "")})
                return 302, {"Location": f"{self.downloads.url}/{quote(name)}?{query}"}, b"Found"
        elif path.startswith("/api/datasets/team/set/tree/main"):
            if (folder := self.folder / path.partition("/main")[2].lstrip("/")).is_dir():
                return _json([self._entry(child) for child in folder.iterdir()])
        elif path in ("/api/datasets/team/set", "/api/datasets/team/set/revision/main"):
            return _json({"id": "team/set"})
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    def _entry(self, path):
        kind, name = "directory" if path.is_dir() else "file", str(path.relative_to(self.folder))
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": str(path.stat().st_mtime_ns)}


class MockGcs(WebServer):
    """The JSON API, with the bucket `bucket`."""

    def answer(self, handler):
        path, query = _path_and_query(handler)
        name = path.partition("/b/bucket/o/")[2]
        if path.endswith("/b/bucket/o"):
            files, prefixes = _listing(self.folder, query)
            return _json(
                {"kind": "storage#objects", "items": [*map(self._entry, files)], "prefixes": prefixes}
            )
        if not (self.folder / name).is_file():
            return 404, {}, b""
        return handler.served(self.folder / name) if query.get("alt") == "media" else _json(self._entry(name))

    def _entry(self, name):
        found = (self.folder / name).stat()
        return {
            "bucket": "bucket",
            "name": name,
            "size": str(found.st_size),
            "generation": str(found.st_mtime_ns),
        }


class MockAzure(WebServer):
    """The account `account`, with the container `box`."""

    @property
    def connection_string(self):
        return f"AccountName=account;AccountKey=ZHVtbXkta2V5;BlobEndpoint={self.url}/account"

    def answer(self, handler):
        path, query = _path_and_query(handler)
        if query.get("comp") == "list":
            files, prefixes = _listing(self.folder, query)
            entries = [*map(self._entry, files)]
            entries += [f"<BlobPrefix><Name>{escape(prefix)}</Name></BlobPrefix>" for prefix in prefixes]
            text = (
                f'<EnumerationResults ServiceEndpoint="{self.url}/account" ContainerName="box">'
                f"<Delimiter>/</Delimiter><Blobs>{''.join(entries)}</Blobs><NextMarker/></EnumerationResults>"
            )
            return 200, {"content-type": "application/xml"}, text.encode()
        if not (file := self.folder / path.removeprefix("/account/box/")).is_file():
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        status, headers, body = handler.served(file)
        return status, headers | {"x-ms-blob-type": "BlockBlob", "last-modified": DATE}, body

    def _entry(self, name):
        found = (self.folder / name).stat()
        return (
            f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
            f"<Etag>{found.st_mtime_ns}</Etag><Content-Length>{found.st_size}</Content-Length>"
            "<BlobType>BlockBlob</BlobType></Properties></Blob>"
        )
