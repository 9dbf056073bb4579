"""A TCP relay that delays each request and counts the bytes of the answers, in a process of its own."""

import contextlib
import fcntl
import multiprocessing
import os
import socket
import threading
import time


@contextlib.contextmanager
def relay(endpoint, delay):
    """Yields the relay's endpoint, and a shared number: the bytes that it has passed to clients."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    context = multiprocessing.get_context("fork")
    count = context.Value("q")
    process = context.Process(target=_serve, args=(listener, int(endpoint.rpartition(":")[2]), delay, count))
    process.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", count
    finally:
        process.kill()
        process.join()
        listener.close()


def _serve(listener, port, delay, count):
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_requests, args=(client, server, delay)).start()
        threading.Thread(target=_answers, args=(server, client, count)).start()


def _requests(client, server, delay):
    with contextlib.suppress(OSError):
        while request := client.recv(1 << 16):
            time.sleep(delay)
            server.sendall(request)
        server.shutdown(socket.SHUT_RDWR)


def _answers(server, client, count):
    """By splice, which copies nothing, so that the relay takes little of the two cores."""
    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 20)
    with contextlib.suppress(OSError):
        while size := os.splice(server.fileno(), into, 1 << 20):
            with count.get_lock():
                count.value += size
            while size:
                size -= os.splice(out, client.fileno(), size)
        client.shutdown(socket.SHUT_RDWR)
    os.close(out), os.close(into)
