"""Reads a shard from the output of a `pipe:` command."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError

from shardpipes._errors import ShardError
from shardpipes._errors.masking import scrubbed, variables_of
from shardpipes._io.remote.retries import Transient
from shardpipes._io.remote.source import Chunks, Source, Stat
from shardpipes._io.remote.stalls import StallDetector

# This script runs the command beside a watchdog that reads the script's standard input. Our end of that pipe
# closes when this process dies, even by SIGKILL, and the watchdog then kills the whole process group.
_WATCHDOG_SCRIPT = """
exec 3<&0 </dev/null
(read line <&3; kill -9 0) >/dev/null 2>&1 &
/bin/sh -c "$1" 3<&-
status=$?
kill -9 $! 2>/dev/null; wait $! 2>/dev/null
exit $status
"""
_CHUNK = 1 << 20
_STDERR_KEPT = 64 << 10
_CANNOT_RUN = (126, 127)
"""The shell exits with these statuses if the command is not executable or is not found."""


class CommandSource(Source):
    """The standard output of a shell command. Each try runs the command again from the start."""

    @property
    def _directory(self) -> str:
        return str((self.options or {})["directory"])

    @property
    def is_identified_by_version(self) -> bool:
        return False  # its output may depend on any file, setting or variable

    def try_stat(self) -> Stat:
        return Stat(version=repr((self._directory, variables_of(self.url))))

    def try_read(self, start: int, stop: int | None) -> Chunks:
        argv = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", self.url.removeprefix("pipe:")]
        pipe, stderr = subprocess.PIPE, bytearray()
        with subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0, cwd=self._directory
        ) as process:
            try:
                yield from self._output(process, stderr)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        if process.returncode:
            # Scrub before truncating, because a part of a secret would not be recognised.
            output = scrubbed(stderr.decode(errors="replace"), self.url, None).strip()[-500:]
            problem = f"the command exited with status {process.returncode}."
            if output:
                problem += f" It said: {output!r}"
            # An exit status cannot tell a missing object from a dropped connection, so it gets fewer tries.
            raise ShardError(problem) if process.returncode in _CANNOT_RUN else Transient(problem, retries=6)

    def _output(self, process: subprocess.Popen[bytes], stderr: bytearray) -> Chunks:
        """Yield the command's standard output, and keep the end of its standard error in `stderr`.

        This stops when the command exits rather than when its pipes close, because a helper that the command
        started may keep them open for longer.
        """
        assert process.stdout is not None
        assert process.stderr is not None
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, _CHUNK)
        detector = StallDetector()
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            selector.register(process.stderr, selectors.EVENT_READ)
            while True:
                started = time.monotonic()
                ended = process.poll() is not None
                ready = selector.select(0 if ended else 0.1 if selector.get_map() else 0.001)
                detector.record(0, time.monotonic() - started)
                if ended and not ready:
                    return
                for key, _ in ready:
                    if not (data := os.read(key.fd, _CHUNK)):
                        selector.unregister(key.fileobj)
                    elif key.fileobj is process.stdout:
                        detector.record(len(data), 0)
                        yield data
                    else:
                        stderr[:] = (stderr + data)[-_STDERR_KEPT:]
                if self.cancel.is_set():
                    raise CancelledError
                if process.poll() is None or (ended and ready):  # one that has just exited is not stalled
                    detector.check()
