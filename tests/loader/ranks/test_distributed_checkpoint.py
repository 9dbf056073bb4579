"""`torch.distributed.checkpoint` keeps each key of a state once, from a rank of its own choosing."""

import json
from itertools import islice, product

import pytest
import torch.distributed.checkpoint as dcp

import shardpipes as sp
from loader.ranks.graphs import build, numbers
from support import ROOT, numbered_shards, ranked, torchrun

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SIZES = [13, 2, 0, 21, 5, 19]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The data, the folder of the checkpoints, and what each of three ranks saw."""
    data, out = numbered_shards(tmp_path_factory.mktemp("data"), SIZES), tmp_path_factory.mktemp("out")
    result = torchrun(3, ROOT / "tests/loader/ranks/checkpoint_job.py", data, out)
    assert result.returncode == 0, result.stderr
    return data, out, [json.loads((out / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("name", ["process group", "skipping", "explicit ranks"])
def test_fsdp2_on_three_ranks_resumes_to_the_same_batches_and_weights(job, name):
    for results in job[2]:
        unbroken = results[name]["unbroken"]
        assert len(unbroken["updates"]) > 3
        assert results[name]["resumed"] == [
            {"updates": unbroken["updates"][done:], "weights": unbroken["weights"]} for done in (1, 2, 3)
        ]


def test_a_checkpoint_of_three_ranks_loads_on_one(job):
    data, out, ranks = job
    loader = sp.DataLoader2(build("uncounted", data))
    dcp.load({"loader": loader}, checkpoint_id=out / "process group" / "1")
    seen = [batch for results in ranks for batch in results["process group"]["unbroken"]["updates"][0]]
    assert numbers([*seen, *loader]) == list(range(sum(SIZES)))


def test_a_checkpoint_that_holds_a_state_of_version_1_loads(numbered, tmp_path):
    golden = json.loads((ROOT / "tests/golden/state-v1.json").read_text())
    dcp.save({"loader": golden["state after 3 steps"]}, checkpoint_id=tmp_path)
    samples = sp.list_shards(numbered).detshuffle().sharding_filter().load_tar(interleave=2).group_by_key()
    loader = sp.DataLoader2(samples.detshuffle(5).map(lambda sample: int(sample["cls"])).batch(3))
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert list(loader) == [[n for n, _ in batch] for batch in golden["epochs"][0][3:]]


def test_ranks_at_different_steps_resume_whichever_rank_each_key_is_taken_from(numbered):
    pipe = build("uncounted", numbered)
    loaders = [ranked(pipe, rank, 2) for rank in range(2)]
    list(islice(loaders[0], 2))
    list(loaders[1])
    states = [loader.state_dict() for loader in loaders]
    differing = [key for key in states[0].keys() & states[1].keys() if states[0][key] != states[1][key]]
    assert sorted(differing) == ["finished", "step"]
    for choice in product(states, repeat=len(differing)):
        merged = (
            states[0] | states[1] | {key: state[key] for key, state in zip(differing, choice, strict=True)}
        )
        resumed = [ranked(pipe, rank, 2) for rank in range(2)]
        for loader in resumed:
            loader.load_state_dict(merged)
        assert list(map(list, resumed)) == [list(ranked(pipe, 0, 2))[2:], []]
