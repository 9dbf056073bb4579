"""Servers on 127.0.0.1: an S3 store, and an HTTP server or proxy that fails on demand."""

import contextlib
import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pytest

KEY, SECRET = "testing-key", "testing-secret-value"
HAS_MINIO = shutil.which("minio") is not None


def aws_environment(endpoint):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def s3_server(folder):
    """MinIO if it is installed, else moto. Yields the endpoint."""
    port = free_port()
    line = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if HAS_MINIO:
        line = ["minio", "server", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    env = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    env |= {"HOME": str(folder), "PATH": os.environ["PATH"], "AWS_EC2_METADATA_DISABLED": "true"}
    with subprocess.Popen(line, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _answers(port, "/minio/health/cluster" if HAS_MINIO else "/"):
                assert server.poll() is None, f"{line} has ended"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@contextlib.contextmanager
def ray_cluster(cpus):
    """A head node with this many CPUs, to which this process is connected. Yields Ray's `Cluster`."""
    import ray  # it reads its settings now
    from ray.cluster_utils import Cluster

    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    # Not pytest's folders, whose paths are too long for sockets.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        head = {"num_cpus": cpus, "include_dashboard": False, "_system_config": quick}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def _answers(port, path):
    with (
        contextlib.suppress(OSError),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link,
    ):
        link.request("GET", path)
        return link.getresponse().status == 200


@dataclass
class Request:
    method: str
    target: str
    size: int
    """Of the answer's body."""
    headers: http.client.HTTPMessage

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)


class WebServer(ThreadingHTTPServer):
    """Serves a folder, or passes requests on to `upstream`.

    `fault(request)` may return a status, perhaps in a tuple with a body and headers, or a function that
    writes the answer itself, as `fault(stream, head, body)`. It may also return "drop" or "stall", to end or
    halt the body half way.
    """

    request_queue_size = 128

    def __init__(self, folder=None, upstream=None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.folder, self.upstream = folder, upstream
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.ranges = self.totals = True
        self.fault = lambda request: None
        self.requests, self.headers_seen = [], []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def answer(self, handler):
        """The status, headers and body for a request."""
        if self.upstream:
            return handler.forwarded()
        return handler.served(self.folder / unquote(urlsplit(handler.path).path).lstrip("/"))

    def downloaded(self, suffix=".tar"):
        return sum(r.size for r in self.requests if r.method == "GET" and r.path.endswith(suffix))


def _whole_answer(status, body=b"", headers=None):
    return status, body, headers or {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        status, headers, body = self.server.answer(self)
        request = Request(self.command, self.path, len(body), self.headers)
        self.server.requests.append(request)
        self.server.headers_seen.append(self.headers)
        fault = self.server.fault(request)
        if isinstance(fault, int | tuple):
            status, body, headers = _whole_answer(*fault if isinstance(fault, tuple) else [fault])
        lines = [f"HTTP/1.1 {status} {self.responses[status][0]}"]
        lines += [f"{name}: {value}" for name, value in ({"content-length": len(body)} | headers).items()]
        head, body = "\r\n".join([*lines, "", ""]).encode(), b"" if self.command == "HEAD" else body
        if callable(fault):
            fault(self.wfile, head, body)
        else:
            self.wfile.write(head)
            self.wfile.write(body[: len(body) // 2] if isinstance(fault, str) else body)
        if fault == "stall":
            self.server.closing.wait()
        self.close_connection |= isinstance(fault, str) or callable(fault)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def forwarded(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.server.upstream).netloc)) as link:
            link.request(self.command, self.path, body, headers)
            answer = link.getresponse()
            headers = {k.lower(): v for k, v in answer.getheaders()}
            headers = {k: v for k, v in headers.items() if k not in ("transfer-encoding", "connection")}
            return answer.status, headers, answer.read()

    def served(self, path):
        if path.is_dir():
            links = "".join(f'<a href="{quote(child.name)}">file</a>' for child in path.iterdir())
            return 200, {"content-type": "text/html"}, links.encode()
        if not path.exists():
            return 404, {}, b"missing"
        data, headers = path.read_bytes(), {"etag": f'"{path.stat().st_mtime_ns}"'}
        wanted = re.fullmatch(
            r"bytes=(\d+)-(\d+)", self.headers.get("x-ms-range") or self.headers.get("Range", "")
        )
        if not wanted or not self.server.ranges:
            return 200, headers, data
        start, stop = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
        if start >= len(data):
            return 416, {}, b""
        total = len(data) if self.server.totals else "*"
        return 206, headers | {"content-range": f"bytes {start}-{stop - 1}/{total}"}, data[start:stop]

    def log_message(self, *arguments):
        pass
