"""Runs the `shardpipes` command in a fork for each line of its input, so that torch is imported only once.

A line has the arguments, the folder, the environment, and the files for the two outputs.
"""

import gc
import json
import os
import sys

from shardpipes._cli.app import main

if __name__ == "__main__":
    gc.freeze()
    while line := sys.stdin.readline():
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        sys.argv[1:], folder, environment, outputs = json.loads(line)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:1] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
        for descriptor, path in enumerate([os.devnull, *outputs]):
            os.dup2(os.open(path, os.O_RDWR), descriptor)
        sys.exit(main())
