"""A training job for torchrun: `job.py SCRIPT DATA OUT`. Each rank writes what it saw to OUT."""

import json
import os
import signal
import sys
import time
import warnings
from itertools import islice, product
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardpipes as sp
from loader.ranks import graphs
from random_graphs import Repeatable
from support import number, samples

RESUMED = ("counted", "uncounted", "mixture", "resample", "skip")
script, data, out = sys.argv[1], sys.argv[2], Path(sys.argv[3])
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
results = {}


def loader(pipe, workers=0, seed=0, on_change="raise", **options):
    services = sp.DistributedReadingService(**options), sp.MultiProcessingReadingService(workers)
    return sp.DataLoader2(
        pipe,
        reading_service=sp.SequentialReadingService(*services),
        seed=seed,
        mark_padding=True,
        on_change=on_change,
    )


def train(steps, group=None):
    """The all-reduce would hang, or add up wrongly, if ranks took different numbers of steps."""
    seen = []
    for step, item in enumerate(steps):
        total = torch.tensor(step)
        dist.all_reduce(total, group=group)
        assert total == step * dist.get_world_size(group)
        seen.append(item)
    return seen


def report():
    (out / f"{script}-{rank}.json").write_text(json.dumps(results))


def epochs():
    for kind in ("counted", "uncounted", "one shard", "by sample", "mixture", "skip"):
        # With no service named.
        running = sp.DataLoader2(graphs.build(kind, data), mark_padding=True)
        results[kind] = [train(running), train(running)]
        dropping = loader(graphs.build(kind, data), uneven="drop")
        results[f"{kind} drop"] = train(dropping)
    results["length"] = (
        len(loader(graphs.build("counted", data))),
        len(loader(graphs.build("counted", data), uneven="drop")),
    )
    results["evaluated"] = list(sp.DataLoader2(sp.graph("samples", data, train=False).map(number).batch(4)))
    results["allow"] = list(loader(graphs.build("uncounted", data), uneven="allow"))

    in_order = sp.list_shards(data).sharding_filter().load_tar().group_by_key()
    filters = {"empty by data": lambda sample: number(sample) < 7, "empty by rank": lambda sample: rank != 1}
    for name, keep in filters.items():
        pipe = in_order.filter(keep).map(graphs.augmented).batch(2)
        with warnings.catch_warnings(record=True, action="always") as warned:
            results[name] = train(loader(pipe, workers=1))
        results[f"{name} warnings"] = [str(warning.message) for warning in warned]
        results[f"{name} drop"] = train(loader(pipe, uneven="drop"))

    for uneven in ("pad", "drop"):
        running = loader(graphs.build("uncounted", data), workers=1, uneven=uneven)
        if rank == 0:
            next(iter(running))
            if uneven == "pad":
                list(islice(running, 3))
        dist.barrier()
        running.set_epoch(0)
        broken = train(islice(running, 2))
        running.set_epoch(0)
        results[f"looks {uneven}"] = [broken, train(running), train(running)]

    for kind, uneven, count in product(("counted", "uncounted", "skip"), ("pad", "drop"), (2, 6)):
        running = loader(graphs.build(kind, data), uneven=uneven)
        steps = train(islice(iterator := iter(running), 2))
        running.skip(count)
        states = [running.state_dict()]
        dist.broadcast_object_list(states)
        steps += train(iterator)
        running.load_state_dict(states[0])
        results[f"{kind} {uneven} skipping {count}"] = [steps, train(running)]

    if rank == 0:
        results["alone"] = list(loader(graphs.build("uncounted", data), rank=0, world_size=1))
        results["alone unsplit"] = list(sp.DataLoader2(samples(data).replicate().map(number)))
    dist.barrier()

    sums = torch.zeros(2)
    for batch, is_padding in train(
        loader(in_order.map(lambda sample: number(sample) ** 2).batch(3).collate())
    ):
        sums += 0 if is_padding else torch.tensor([batch.sum(), len(batch)])
    dist.all_reduce(sums)
    results["metric"] = sums.tolist()

    pair, single = dist.new_group([0, world_size - 1]), dist.new_group([1])
    group = single if 0 < rank < world_size - 1 else pair
    results["group"] = train(loader(graphs.build("uncounted", data), group=group), group)


def counts():
    """Each rank has a cache of its own, as it would on a node of its own."""
    os.environ["XDG_CACHE_HOME"] = str(out / f"cache-{rank}")
    for turn in range(world_size):
        if turn == rank:
            results["length"] = len(sp.list_shards(data).load_parquet())
        dist.barrier()


def siblings():
    """Imitates `split_group` of torch 2.6 to 2.9, which gives all its groups one store and one prefix."""
    group, _ = dist.new_subgroups(2)
    shared = dist.PrefixStore("split", dist.group.WORLD.get_group_store())
    dist.ProcessGroup.get_group_store = lambda _: shared
    pipe = graphs.shuffled(sp.list_shards(data)).filter(lambda sample: rank < 2 or number(sample) % 3 == 0)
    running = loader(pipe.map(graphs.augmented).batch(2), group=group, timeout=30)
    for turn in ([1, 3], [0], [1, 3]):  # so that rank 3 meets the keys of rank 0 before those of rank 2
        if rank in turn:
            next(iter(running))
        dist.barrier()
    results["steps"] = train(running, group)


def faults():
    def failure(running):
        try:
            list(running)
        except sp.PipeError as error:
            return f"{type(error).__name__}: {error}"
        finally:
            if "killed" not in results:
                dist.barrier()

    for kind in ("counted", "uncounted"):
        pipe = graphs.build(kind, data)
        # Where all ranks wait, they see that it is hopeless long before the timeout.
        results[f"{kind} seed"] = failure(loader(pipe, seed=10 + (rank == 1)))
        running = loader(pipe, seed=20)
        running.set_epoch(5 * (rank == 1))
        results[f"{kind} epoch"] = failure(running)
    running = loader(graphs.build("counted", data), seed=25, timeout=5)
    next(iter(running))
    running.load_state_dict(running.state_dict()) if rank == 0 else None
    results["state"] = failure(running)
    results["data"] = failure(loader(graphs.build("one shard" if rank == 1 else "uncounted", data), seed=30))
    results["endless"] = failure(
        loader(sp.from_iterable(range(9)).sharding_filter().cycle(), seed=40 + (rank == 1), timeout=1)
    )
    results["alone"] = failure(loader(graphs.build("counted", data), seed=50, timeout=1) if rank == 0 else [])

    shuffled_apart = map(int, torch.randperm(40, generator=torch.Generator().manual_seed(rank)))
    results["items"] = failure(
        loader(sp.from_iterable(Repeatable(list(shuffled_apart))).sharding_filter(), seed=55, timeout=5)
    )

    results["killed"] = None
    report()
    if (child := os.fork() if rank == 1 else 0) == 0:  # torchrun would end all ranks if it saw one die
        running = loader(graphs.build("uncounted", data), seed=60, timeout=3)
        if rank == 1:
            next(iter(running))
            os.kill(os.getpid(), signal.SIGKILL)
        results["killed"] = failure(running)
    else:
        os.waitpid(child, 0)


def killed():
    """Rank 0 alone saves, after every step and epoch. Then all die, part way through the last run."""
    for kind in RESUMED:
        running, seen, states = loader(graphs.build(kind, data), seed=3), [], []
        for _ in range(3):
            for item in running:
                seen.append(item)
                time.sleep(0.02 * (len(seen) % 3 == 0))  # so that some marks are fresh and some old
                dist.barrier()
                if rank == 0:
                    states.append([len(seen), running.state_dict()])
            if rank == 0:
                states.append([len(seen), running.state_dict()])
        results[kind] = seen
        if rank == 0:
            torch.save(states, out / f"{kind}.pt")
    report()
    for _ in loader(graphs.build("uncounted", data), workers=1):
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def resumed():
    for kind in RESUMED:
        running, results[kind] = loader(graphs.build(kind, data), workers=rank % 2), []
        for done, state in torch.load(out / f"{kind}.pt", weights_only=True):
            running.load_state_dict(state)
            rest = []
            for epoch in range(running.epoch, min(running.epoch + 2, 3)):
                running.set_epoch(epoch)
                rest += train(running)
            results[kind].append([done, state["epoch"] + state["finished"], rest])


def resized():
    """Goes on from rank 0's state of the last job, for `sys.argv[4]` steps or to the end."""
    for kind in ("counted", "uncounted", "mixture", "skip", "by sample"):
        running, path = (
            loader(graphs.build(kind, data), workers=int(kind == "skip" and rank < 2)),
            out / f"{kind}.pt",
        )
        if path.exists():
            running.load_state_dict(torch.load(path, weights_only=True))
        dist.barrier()
        results[kind] = train(islice(running, int(sys.argv[4]) or None))
        if rank == 0:
            torch.save(running.state_dict(), path)


def changed():
    """On 3 ranks it trains on a mixture for a while. On 2 it goes on with another, from the checkpoints."""
    is_first = world_size == 3
    sources = [
        {"shard_path": f"{data}/00{{0,1,2}}.tar" if is_first else f"{data}/00{{0,2}}.tar", "name": "old"}
    ]
    sources += [] if is_first else [{"shard_path": f"{data}/00{{3,4}}.tar", "name": "new"}]
    pipe = graphs.shuffled(sp.mix(sources)).map(number).batch(4 if is_first else 2).collate()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for way in "torch", "dcp":
        running = loader(pipe, workers=int(way == "torch"), on_change="continue")
        if not is_first and way == "torch":
            running.load_state_dict(torch.load(out / "loader.pt", weights_only=True))
        elif not is_first:
            dcp.load({"loader": running}, checkpoint_id=out / "dcp")
        results[way] = []
        for batch, is_padding in islice(running, 3 if is_first else None):
            model(batch[:, None].float()).mean().backward()
            optimizer.step()
            results[way].append([batch.tolist(), is_padding])
            if not is_first and len(results[way]) == 4:  # a changed run is saved and resumed like any other
                dist.broadcast_object_list(states := [running.state_dict()])
        if not is_first:
            running.load_state_dict(states[0], on_change="raise")
            results[f"{way} again"] = [[batch.tolist(), is_padding] for batch, is_padding in train(running)]
        elif way == "dcp":
            dcp.save({"loader": running}, checkpoint_id=out / "dcp")
        elif rank == 0:
            torch.save(running.state_dict(), out / "loader.pt")
    carrying = loader(
        graphs.shuffled(sp.list_shards(data, index=True)).map(number).batch(1).with_epoch(10, carry=True)
    )
    if not is_first:
        dcp.load({"loader": carrying}, checkpoint_id=out / "carrying")
    results["carry"] = train(carrying) + train(carrying)
    if is_first:
        dcp.save({"loader": carrying}, checkpoint_id=out / "carrying")
    documents = graphs.shuffled(sp.list_shards(data)).map(
        lambda sample: {"__key__": sample["__key__"], "input_ids": [number(sample) + 1] * 3}
    )
    delayed = documents.scan(lambda held, document: ([document], held), [], flush=list)
    pipes = {
        "pack": documents.pack(4 if is_first else 5, window=3).map(lambda row: row["input_ids"].tolist()),
        "scan": delayed.map(lambda document: document["input_ids"]),
    }
    for name, pipe in pipes.items():
        running = loader(pipe if is_first else pipe.exclude(["00099"]), on_change="continue")
        if not is_first:
            dcp.load({"loader": running}, checkpoint_id=out / name)
        results[name] = train(islice(running, 4 if is_first else None))
        if is_first:
            dcp.save({"loader": running}, checkpoint_id=out / name)


def language_model():
    """Two ranks take the first steps and save. Four ranks take all steps, and then go on from that save."""
    sources = {name: f"{data}/{name}" for name in ("web", "code")}
    weights = sp.Schedule({0: {"web": 1}, 20: {"web": 1, "code": 2}})
    pipe = sp.graph("text_packed", sources, weights=weights, lanes=8, length=16, batch_size=8 // world_size)

    def train_from(checkpoint, steps):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(256, 8), torch.nn.Linear(8, 256))
        running, seen = loader(pipe, workers=1, on_change="continue"), []
        if checkpoint is not None:
            model.load_state_dict(checkpoint["model"]), running.load_state_dict(checkpoint["loader"])
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(parallel.parameters(), lr=1)
        for batch, _ in islice(running, steps):
            tokens = batch["input_ids"]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(parallel(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
            optimizer.step()
            seen.append(tokens.tolist())
        if world_size == 2 and rank == 0:
            torch.save({"model": model.state_dict(), "loader": running.state_dict()}, out / "model.pt")
        dist.barrier()
        return {"rows": seen, "bias": model[1].bias.tolist()}

    results["fresh"] = train_from(None, 4 if world_size == 2 else 9)
    if world_size == 4:
        results["resumed"] = train_from(torch.load(out / "model.pt"), 5)
        results["changed"] = documents_read_for_a_change(sources)


def documents_read_for_a_change(sources):
    """Return the documents of this rank's lane, and those that it reads to go on and to save a state."""
    read = []

    def rows(buffer):
        options = {"weights": {"web": 1, "code": 1}, "length": 16, "batch_size": 2, "shuffle_buffer": buffer}
        pipe = sp.graph(
            "text_packed", sources, tokenizer=lambda text: read.append(text) or [1] * 5, **options
        )
        return sp.DataLoader2(pipe, on_change="continue")

    def state_after_two_steps(running):
        list(islice(running, 2))
        dist.barrier()
        dist.broadcast_object_list(states := [running.state_dict()])
        return states[0]

    own = [row["text"] for url in sources.values() for row in sp.DataLoader2(sp.graph("samples", url))]
    state = state_after_two_steps(rows(10))
    read.clear()
    changed = rows(20)
    changed.load_state_dict(state)
    state_after_two_steps(changed)
    return {"own": own, "read": read}


globals()[script]()
report()
dist.destroy_process_group()
