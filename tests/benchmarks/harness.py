"""Runs the sides of a benchmark in alternation, each in a fresh process, and reports their ratios."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

DATA = Path(os.environ.get("SHARDPIPES_BENCH_DATA", Path(tempfile.gettempdir()) / "shardpipes-bench"))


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
    """Each side's rate in each round. Every other round runs in reverse, so that drift favours nobody."""
    rates = {side: [] for side in sides}
    for number in range(rounds):
        for side in sides if number % 2 == 0 else reversed(sides):
            rates[side].append(run_side(script, side, *arguments))
        print(f"round {number + 1}: " + ", ".join(f"{s} {r[-1]:,.0f}" for s, r in rates.items()), flush=True)
    return rates


def compare(rates, ours, theirs, target):
    """Print the median of the rounds' ratios. True if it reaches the target."""
    ratios = [one / other for one, other in zip(rates[ours], rates[theirs], strict=True)]
    ratio = statistics.median(ratios)
    print(
        f"{ours} {statistics.median(rates[ours]):,.0f}/s against {theirs} "
        f"{statistics.median(rates[theirs]):,.0f}/s: {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"target {target}x {'met' if ratio >= target else 'MISSED'}"
    )
    return ratio >= target


def within(what, found, limit):
    print(f"{what}: {found:,.3f}, limit {limit:,.6g} {'met' if found <= limit else 'MISSED'}")
    return found <= limit


def describe_machine(*packages):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
