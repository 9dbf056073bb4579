"""What the statistics cost. They have no switch, so the other side has the clocks cut out."""

import __future__

import ast
import inspect
import statistics
import sys
import textwrap
import time
from collections import deque

import harness
import jpeg
import records

import shardpipes as sp
from shardpipes._runtime import meter
from shardpipes._tasks import program_calls

ROUNDS = 300


class _NoClocks(ast.NodeTransformer):
    def visit_AugAssign(self, node):
        return ast.Pass() if ast.unparse(node.target).startswith("clock.") else node

    def visit_Call(self, node):
        return ast.Constant(0) if ast.unparse(node) == "perf_counter()" else self.generic_visit(node)


def replacements():
    found = []
    timed = {program_calls._Group: ["run", "_value_of"]}
    for owner, names in timed.items():
        for name in names:
            function, made = getattr(owner, name), {}
            tree = _NoClocks().visit(ast.parse(textwrap.dedent(inspect.getsource(function))))
            flags = __future__.annotations.compiler_flag
            exec(
                compile(ast.fix_missing_locations(tree), "<no clocks>", "exec", flags),
                function.__globals__,
                made,
            )
            found.append((owner, name, made[name]))
    return [*found, (meter.Meter, "gauged", lambda self, node, stream, in_blocks: stream)]


def cost(pipe, off):
    """In percent of the CPU time: the median over pairs of short passes, all in this process."""
    sides = {True: [(owner, name, getattr(owner, name)) for owner, name, _ in off], False: off}
    loader, ratios = sp.DataLoader2(pipe), []
    for number in range(ROUNDS):
        seconds = {}
        for on in (True, False) if number % 2 else (False, True):
            for change in sides[on]:
                setattr(*change)
            loader.set_epoch(0)
            started = time.process_time()
            deque(loader, 0)
            seconds[on] = time.process_time() - started
            assert bool(loader.stats()["stages"]) is on
        ratios.append(seconds[True] / seconds[False])
    for change in sides[True]:
        setattr(*change)
    return 100 * (statistics.median(ratios) - 1)


def main():
    harness.describe_machine("torch")
    small = records.data() / "000.tar"
    pipes = {
        "JPEGs": sp.graph("image_classification", jpeg.data() / "000.tar", batch_size=16).header(1),
        "small records": records.graph(small),
        "small records with skip": sp.graph("embeddings", small, on_error="skip", batch_size=256).header(8),
    }
    off = replacements()
    met = [
        harness.within(f"Percent more CPU time for {name}", cost(pipe, off), 2)
        for name, pipe in pipes.items()
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
