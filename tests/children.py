"""Ending the processes that a test has started, so that a failure never turns into a wait."""

import contextlib
import subprocess

import psutil


def kill_all(processes):
    """psutil does not signal a process whose id has been given to another since."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Script(subprocess.Popen):
    """A plain `Popen` waits for its child at the end of a `with` block, even if the test has failed in it."""

    def kill_with_descendants(self):
        if self.poll() is None:
            process = psutil.Process(self.pid)
            kill_all([process, *process.children(recursive=True)])
            self.wait()

    def __exit__(self, kind, error, traceback):
        if error is not None:
            self.kill_with_descendants()
        super().__exit__(kind, error, traceback)
