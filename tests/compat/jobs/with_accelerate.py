import time

import accelerate
import torch
from common import OUT, changed_graph, graph, loader, long_runs, report, row, workers_for

import shardpipes as sp


def setting(counted, workers=2, batches=None):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return accelerator, *accelerator.prepare(model, optimizer, batches or loader(counted, workers=workers))


def train(counted, resume=None, skip=False):
    accelerator, model, optimizer, batches = setting(counted, workers_for(resume))
    steps, folder = [], OUT / f"{counted}"
    if resume is not None:
        accelerator.load_state(folder / resume)
    for epoch in range(batches.epoch, 3):
        state = batches.state_dict()
        done = 0 if state["finished"] else state["step"]
        for step, batch in enumerate(accelerate.skip_first_batches(batches, done) if skip else batches, done):
            assert batch["name"] == [f"{n:05d}" for n in batch["number"]]
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["x"]).mean())
                optimizer.step()
                optimizer.zero_grad()
            steps.append({"epoch": epoch, "batch": row(batch), "synced": accelerator.sync_gradients})
            if resume is None:
                accelerator.save_state(folder / f"{epoch}-{step}")
        if resume is None:
            accelerator.save_state(folder / f"{epoch}-end")
    accelerator.wait_for_everyone()
    return steps


def evaluate(counted):
    accelerator = accelerate.Accelerator(cpu=True)
    batches, numbers, names = accelerator.prepare(loader(counted, train=False)), [], []
    for batch in batches:
        numbers += accelerator.gather_for_metrics({"n": batch["number"]})["n"].tolist()
        names += accelerator.gather_for_metrics(batch["name"])
    return {"numbers": numbers, "names": names, "padding": batches.stats()["padding"]}


def split_twice(dispatch):
    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    try:
        return len(
            list(accelerator.prepare(torch.utils.data.DataLoader(graph(True).unbatch(), batch_size=2)))
        )
    except sp.GraphError as error:
        return str(error)


def long_run(name, pipe, resume):
    accelerator, _, _, batches = setting(True, 0, sp.DataLoader2(pipe, on_change="continue"))
    if resume:
        accelerator.load_state(OUT / name)
    steps = []
    for _ in range(batches.epoch, 3):
        for batch in batches:
            steps.append(row(batch))
            time.sleep(
                0.5 * (len(steps) == 3) * accelerator.process_index
            )  # rank 0 saves while rank 1 is late
            if len(steps) == 4 and not resume:
                accelerator.save_state(OUT / name)
    accelerator.wait_for_everyone()
    return steps


results = {"long runs": long_runs(long_run)}
for counted in (True, False):
    whole = train(counted)
    last = sum(step["epoch"] == 0 for step in whole) - 1
    stops = {"0-1": 2, f"0-{last}": last + 1, "0-end": last + 1, "1-0": last + 2}
    results[f"counted={counted}"] = {
        "whole": whole,
        "resumed": [[at, train(counted, name, skip)] for name, at in stops.items() for skip in (False, True)],
        "evaluated": evaluate(counted),
    }
accelerator, _, _, changed = setting(True, 0, sp.DataLoader2(changed_graph(), on_change="continue"))
accelerator.load_state(OUT / "True" / "0-1")
results["changed"] = [{"epoch": epoch, "batch": row(batch)} for epoch in range(2) for batch in changed]
results["after a skip"], skipping = [], setting(True, 0)[-1]
for batch in skipping:
    results["after a skip"].append(row(batch))
    skipping.skip(1 if len(results["after a skip"]) == 1 else 0)
skipping = setting(True)[-1]
results["skipped"] = [row(batch) for batch in accelerate.skip_first_batches(skipping, 2)]
results["split twice"] = [split_twice(True), split_twice(False)]
report(results)
