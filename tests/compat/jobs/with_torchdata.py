"""Runs beside torchdata 0.9, whose own loader drives our pipes and services."""

import pickle
from itertools import islice

import torch
import torch.distributed as dist
import torchdata
from common import graph, report, row
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torchdata import dataloader2 as real
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from datapipes import SplitsByWorker, Sums, numbers, ordinary


def ours():
    return sp.SequentialReadingService(sp.DistributedReadingService(), sp.MultiProcessingReadingService(2))


def passes(loader, first, states):
    steps = []
    for epoch in range(first, 3):
        for batch in loader:
            steps.append({"epoch": epoch, "batch": batch})
            states.append((len(steps), epoch, pickle.dumps(loader.state_dict())))
        states.append((len(steps), epoch + 1, pickle.dumps(loader.state_dict())))
    loader.shutdown()
    return steps


def compare_with_torchdata(rank):
    """Each rank reads one unusual graph alone, with both libraries. A difference fails the job."""
    source = IterableWrapper(SplitsByWorker(11))
    dispatched = IterableWrapper(range(11)).sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    datapipe = [Sums(source.sharding_filter().batch(2)), dispatched.zip(source.sharding_filter())][rank]
    alone = sp.DistributedReadingService(rank=0, world_size=1)
    service = sp.SequentialReadingService(alone, sp.MultiProcessingReadingService(2))
    with sp.DataLoader2(datapipe, reading_service=service) as loader:
        found = list(loader)
    with real.DataLoader2(datapipe, reading_service=real.MultiProcessingReadingService(2, "fork")) as loader:
        expected = list(loader)
    assert found == expected != [], (found, expected)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {"version": torchdata.__version__}
    for counted in (True, False):
        loader, states = (
            real.DataLoader2(graph(counted).map(lambda batch: row(batch)), reading_service=ours()),
            [],
        )
        loader.seed(7)
        whole = passes(loader, 0, states)
        resumed = [
            [at, passes(real.DataLoader2.from_state(pickle.loads(state), ours()), epoch, [])]
            for at, epoch, state in states[1:8]
        ]
        results[f"counted={counted}"] = {"whole": whole, "resumed": resumed}

    torch.manual_seed(dist.get_rank())
    with real.DataLoader2(graph(True).map(row), reading_service=sp.InProcessReadingService()) as unseeded:
        items = iter(unseeded)
        items.limit(2)
        parts = [list(items)]
        items.limit(None)
        items.resume()
        results["unseeded"] = [*parts, list(items)]

    their_workers = real.MultiProcessingReadingService(2, "fork")
    theirs = real.SequentialReadingService(
        real.DistributedReadingService(), real.MultiProcessingReadingService(2, "fork")
    )
    loaders = {
        "our loader, our services": sp.DataLoader2(ordinary(24), reading_service=ours()),
        "our loader, their service": sp.DataLoader2(ordinary(24), reading_service=their_workers),
        "their loader, our services": real.DataLoader2(ordinary(24), reading_service=ours()),
        "their loader and services": real.DataLoader2(
            sp.from_iterable([[n] for n in range(24)]).detshuffle().sharding_filter().to_datapipe(),
            reading_service=theirs,
        ),
    }
    for name, loader in loaders.items():
        with loader:
            loader.seed(3)
            results[name] = [numbers(loader), numbers(loader)]
    results["uneven datapipe"] = [
        [item[0], mark] for item, mark in sp.DataLoader2(ordinary(), None, ours(), mark_padding=True)
    ]

    compare_with_torchdata(dist.get_rank())

    stateful = StatefulDataLoader(graph(False).map(row), batch_size=None, num_workers=2)
    first = list(islice(stateful, 1))
    state, stateful = (
        stateful.state_dict(),
        StatefulDataLoader(graph(False).map(row), batch_size=None, num_workers=2),
    )
    stateful.load_state_dict(state)
    results["stateful"] = [n for batch in (*first, *stateful) for n, _ in batch]
    pipe = sp.from_iterable(range(23)).sharding_filter()
    results["spawned"] = list(
        torch.utils.data.DataLoader(pipe, None, num_workers=1, multiprocessing_context="spawn")
    )
    report(results)
    dist.destroy_process_group()
