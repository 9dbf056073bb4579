"""What a change of the run costs with 100,000 shards and 1,024 ranks, and whether resizes add up."""

import json
import logging
import statistics
import sys
import time
from collections import deque
from functools import partial
from itertools import islice
from multiprocessing import Pool

import harness
import resume
from harness import within

import shardpipes as sp
from shardpipes._build.tree import build
from shardpipes._exec.services.distributed import Ranks
from shardpipes._loader.position import LoaderPosition
from shardpipes._loader.state import StateWriter
from shardpipes._model.state import RankPosition
from shardpipes._plan.planner import make_plan
from shardpipes._runtime.context import Context, Run
from support import ranked

SHARDS, PER_SHARD, RANKS, ROUNDS = 100_000, 1000, 1024, 3
STEPS = 500
"""The run stops a third of the way through the epoch."""


def shards(first=0):
    folder = harness.dataset("many-large", partial(resume.write_many, samples=PER_SHARD))
    return sp.list_shards(folder / f"{{{first:06d}..{SHARDS - 1:06d}}}.tar")


def streams_after_steps(ranks):
    """These ranks' positions. Loaders would give the same, but each would shuffle the shards again."""
    root, run = build(make_plan(resume.training(shards())).root), Run(memo={})
    batches = root.input if root.program else root
    streams = (batches.run(Context(rank=rank, world_size=RANKS, counted=True, run=run)) for rank in ranks)
    return [deque(islice(stream, STEPS), 1)[0][1] for stream in streams]


def write_positions(folder):
    shards()  # so that the two processes do not both write them
    with Pool(2) as pool:
        halves = pool.map(streams_after_steps, [range(RANKS // 2), range(RANKS // 2, RANKS)])
    (folder / "streams.json").write_text(json.dumps(halves[0] + halves[1]))


def states_of_all_ranks(pipe, position, own_positions):
    writer = StateWriter(pipe)
    return [
        writer.save(
            position._replace(rank_positions={rank: own}),
            Ranks(rank, len(own_positions), None, "pad", 0, True),
            is_own=True,
        )
        for rank, own in enumerate(own_positions)
    ]


def first_batch(states, first=0, batch=resume.BATCH, world_size=RANKS):
    """The seconds that a new job's rank takes to list the shards, and from there to its first batch."""
    started = time.perf_counter()
    pipe = resume.training(shards(first), batch)
    listed = time.perf_counter()
    loader = ranked(pipe, 300, world_size, uneven="pad", on_change="continue")
    loader.load_state_dict(states)
    next(iter(loader))
    return listed - started, time.perf_counter() - listed, loader


def saving(what, loader, states):
    loader.state_dict()
    times = []
    for _ in islice(loader, 200):
        started = time.perf_counter()
        loader.state_dict()
        times.append(time.perf_counter() - started)
    yield within(f"{what}: milliseconds for state_dict()", statistics.median(times) * 1000, 1)
    yield within(f"{what}: MB of all states together", len(json.dumps(states)) / 1e6, 10)


def at_scale():
    streams = json.loads((harness.dataset("many-positions", write_positions) / "streams.json").read_text())
    position = LoaderPosition(0, 0, STEPS, counted=True, world_size=RANKS, service_digest="")
    states = states_of_all_ranks(
        resume.training(shards()), position, [RankPosition(STEPS, STEPS, one) for one in streams]
    )
    cases = {
        "plain resume": {},
        "half the batch": {"batch": resume.BATCH // 2},
        "a shard removed, half the batch, half the ranks": {
            "first": 1,
            "batch": resume.BATCH // 2,
            "world_size": RANKS // 2,
        },
    }
    times, loaders = {name: [] for name in cases}, {}
    for _ in range(ROUNDS):
        for name, change in cases.items():
            *seconds, loaders[name] = first_batch(states, **change)
            times[name].append(seconds)
    plain, *changes = cases
    for name in cases:
        listing, rest = map(statistics.median, zip(*times[name], strict=True))
        print(f"{name}: {listing:.2f} s to list the shards, and {rest:.2f} s more to the first batch")
    for name in changes:
        ratios = [sum(one) / sum(other) for one, other in zip(times[name], times[plain], strict=True)]
        yield within(f"{name}: over a plain resume", statistics.median(ratios), 3)
    yield from saving("Before a change", loaders[plain], states)
    changed = loaders[changes[-1]]
    reached = changed._loader.schedule.current()  # the other ranks' positions are as long as this one's
    states = states_of_all_ranks(changed.datapipe, reached, [reached.rank_positions[300]] * (RANKS // 2))
    yield from saving("After a change", changed, states)


def resizing():
    """A job on 640 local shards that goes from 4 ranks to 2 and back, with 300 steps in between."""
    folder = harness.dataset("resume", resume.write_shards)
    finite = resume.training(sp.list_shards(folder))
    for name, pipe in ("Finite", finite), ("Endless", finite.cycle()):
        states, starts, rates, sizes = None, [], [], []
        for resizes in range(15):
            loaders = [ranked(pipe, rank, 2 if resizes % 2 else 4) for rank in range(2 if resizes % 2 else 4)]
            for loader in loaders:
                started = time.perf_counter()
                if states is not None:
                    loader.load_state_dict(states)
                next(batches := iter(loader))
                first = time.perf_counter()
                deque(islice(batches, 299), 0)
            starts.append(first - started)
            rates.append(299 * resume.BATCH / (time.perf_counter() - first))
            states = [loader.state_dict() for loader in loaders]
            sizes.append(len(json.dumps(states[0])))
        for what, values in ("first batch, s", starts), ("samples/s", rates), ("bytes of state", sizes):
            print(
                f"{name}, {what}, after 0, 2, 4, ... 14 resizes: "
                + ", ".join(f"{round(one, 2):,g}" for one in values[::2])
            )


if __name__ == "__main__":
    harness.describe_machine("torch")
    logging.getLogger("shardpipes").setLevel(logging.ERROR)
    met = list(at_scale())
    resizing()
    sys.exit(not all(met))
