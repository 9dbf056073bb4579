"""Workers run where sockets behave as on macOS: buffers are small, and sends ignore MSG_DONTWAIT."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import shardpipes as sp
from shardpipes._exec.processes.channel import Channel
from support import encoded, epochs, noise_image

pytestmark = pytest.mark.timeout(60)  # the fault is a deadlock


@pytest.fixture(autouse=True)
def small_sockets(monkeypatch):
    """Forked processes inherit these patches."""
    make_pair, send = socket.socketpair, socket.socket.send

    def small_pair(*arguments):
        pair = make_pair(*arguments)
        for end in pair:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        return pair

    monkeypatch.setattr(socket, "socketpair", small_pair)
    monkeypatch.setattr(
        socket.socket, "send", lambda self, data, flags=0: send(self, data, flags & ~socket.MSG_DONTWAIT)
    )


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    path, jpeg = tmp_path_factory.mktemp("small-sockets") / "0.tar", encoded(noise_image(0))
    with sp.TarWriter(path) as writer:
        for n in range(1500):
            fields = {"jpg": jpeg, "txt": f"text {n} " * 20, "npy": np.full(32, n, np.float32), "cls": n}
            writer.write({"__key__": str(n), **fields})
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("image_text", {"image_size": 8, "batch_size": 48}),
        ("text_packed", {"length": 256}),
        ("embeddings", {"batch_size": 96}),
    ],
    ids=["image_text", "text_packed", "embeddings"],
)
def test_a_named_graph_gives_the_same_batches(shard, name, options):
    pipe = sp.graph(name, shard, **options)
    sp.testing.assert_same(epochs(pipe, 1, 2, "fork"), epochs(pipe, 1))


def test_two_ends_that_both_wait_to_send_get_each_others_message():
    """This happens when workers fail to start while the trainer sends them a large state."""
    one, other = Channel.pair()

    def exchange(channel, message):
        with closing(channel):
            channel.send(message)
            return channel.receive()

    with ThreadPoolExecutor(1) as pool:
        heard = pool.submit(exchange, other, b"b" * 100_000)
        assert (exchange(one, b"a" * 100_000), heard.result()) == (b"b" * 100_000, b"a" * 100_000)
