"""Runs the sides of a benchmark in alternation, each in its own process, and reports their ratios."""

import argparse
import contextlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

DATA = Path(os.environ.get("SHARDPIPES_BENCH_DATA", Path(tempfile.gettempdir()) / "shardpipes-bench"))
SCALE = max(1, os.cpu_count() // 4)
"""A machine with many cores reads so many times the shards, so that its epochs are not too short."""
PILOT_SECONDS = 25
"""Worker counts are tried for at least so long, or noise would choose among them where epochs are short."""


def dataset(name, write):
    """The folder that `write(folder)` fills. It is kept for later runs."""
    folder = DATA / name
    if not folder.exists():
        print(f"Writing {folder} ...", flush=True)
        DATA.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=DATA))
        write(partial)
        partial.rename(folder)
    return folder


def run_side(script, *arguments):
    """What the script prints last, as JSON."""
    command = [sys.executable, script, "--side", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def alternate(script, sides, rounds, *arguments):
    """Each side's rate in each round, from a fresh process each time."""
    return in_rounds(sides, rounds, lambda side: run_side(script, side, *arguments))


def in_rounds(sides, rounds, measure):
    """Every other round runs in reverse, so that drift favours nobody."""
    rates = {side: [] for side in sides}
    for number in range(rounds):
        for side in sides if number % 2 == 0 else reversed(sides):
            rates[side].append(measure(side))
        print(f"round {number + 1}: " + ", ".join(f"{s} {r[-1]:,.0f}" for s, r in rates.items()), flush=True)
    return rates


class Side:
    """A process of its own that holds one loader, and times an epoch of it when asked."""

    def __init__(self, name, workers):
        command = [sys.executable, sys.argv[0], "--serve", name, str(workers)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.workers = workers
        self.rate()  # starts the workers, and fills the page cache

    def rate(self):
        print(file=self.process.stdin, flush=True)
        return next(float(line[5:]) for line in self.process.stdout if line.startswith("rate "))

    def close(self):
        self.process.communicate()


def contest(sides, count, counts):
    """Each side's rate in each round, at the best of its worker counts.

    `sides` maps names to functions from a number of workers to a loader. `count(loader)` reads an epoch,
    checks it, and says how many units it had. `counts(name)` are the numbers of workers to try.
    """
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=sides, default=list(sides))
    parser.add_argument("--workers", nargs="+", type=int, help="Try these counts alone.")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        loader = sides[options.serve[0]](int(options.serve[1]))
        for _ in sys.stdin:
            started = time.perf_counter()
            print(f"\nrate {count(loader) / (time.perf_counter() - started)}", flush=True)
        sys.exit()
    with contextlib.ExitStack() as stack:
        best = {}
        for name in options.only:
            tried = [Side(name, workers) for workers in options.workers or counts(name)]
            pilots = {side: [] for side in tried}
            started = time.perf_counter()
            while len(tried) > 1 and time.perf_counter() - started < PILOT_SECONDS:
                for side in [*tried, *reversed(tried)]:
                    pilots[side].append(side.rate())
            best[name] = max(tried, key=lambda side: sum(pilots[side]))
            stack.callback(best[name].close)
            for side in reversed(tried):
                if side is not best[name]:
                    side.close()
            found = {side.workers: round(statistics.mean(rates)) for side, rates in pilots.items() if rates}
            print(f"{name}: {best[name].workers} workers {found or ''}", flush=True)
        rates = in_rounds(options.only, options.rounds, lambda name: best[name].rate())
    rates_file(Path(sys.argv[0]).stem).write_text(json.dumps(rates))
    return rates


def rates_file(benchmark):
    """Where the latest rates of a contest are kept, for `chart.py`."""
    return DATA / f"{benchmark}-rates.json"


def compare(rates, ours, theirs, target=None):
    """Print the median of the rounds' ratios. True if it reaches the target."""
    if ours not in rates or theirs not in rates:  # left out by --only
        return True
    ratios = [one / other for one, other in zip(rates[ours], rates[theirs], strict=True)]
    ratio = statistics.median(ratios)
    met = target is None or ratio >= target
    print(
        f"{ours} {statistics.median(rates[ours]):,.0f}/s against {theirs} "
        f"{statistics.median(rates[theirs]):,.0f}/s: {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        + ("" if target is None else f", target {target}x {'met' if met else 'MISSED'}")
    )
    return met


def at_least(what, rates, target):
    """Print the median of the rates. True if it reaches the target, or there is none."""
    rate = statistics.median(rates)
    met = target is None or rate >= target
    verdict = "" if target is None else f", target {target:,} {'met' if met else 'MISSED'}"
    print(f"{what}: {rate:,.0f}/s ({min(rates):,.0f} to {max(rates):,.0f}){verdict}", flush=True)
    return met


def within(what, found, limit):
    print(f"{what}: {found:,.3f}, limit {limit:,.6g} {'met' if found <= limit else 'MISSED'}")
    return found <= limit


def describe_machine(*packages):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
