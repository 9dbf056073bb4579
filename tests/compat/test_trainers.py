"""The real trainers, on two gloo ranks with workers and uneven shards."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from support import oldest_trainers, torchrun

ALL = list(range(23))
LENGTHS = pytest.mark.parametrize("counted", [True, False], ids=["with a length", "without"])
VERSIONS = pytest.mark.parametrize("version", ["", "oldest_"], ids=["installed", "oldest"])


def job(name, numbered, folder, path=None, ranks=2):
    done = torchrun(ranks, Path(__file__).parent / "jobs" / f"with_{name}.py", numbered, folder, path=path)
    assert done.returncode == 0, done.stderr[-8000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def huggingface_job(numbered, folder, path=None):
    (folder / "mix.yaml").write_text(
        f"datasets:\n- shard_path: '{numbered}/000.tar'\n- shard_path: '{numbered}/003.tar'\n  choose: 4\n"
        f"- shard_path: '{numbered}/004.tar'\n  repeat: 2\n"
    )
    return job("huggingface", numbered, folder, path)


@pytest.fixture(scope="module")
def accelerate(numbered, tmp_path_factory):
    return job("accelerate", numbered, tmp_path_factory.mktemp("accelerate"))


@pytest.fixture(scope="module")
def lightning(numbered, tmp_path_factory):
    return job("lightning", numbered, tmp_path_factory.mktemp("lightning"))


@pytest.fixture(scope="module")
def oldest_lightning(numbered, tmp_path_factory):
    ranks = job("lightning", numbered, tmp_path_factory.mktemp("lightning"), oldest_trainers())
    assert ranks[0]["version"] == "2.4.0"
    return ranks


@pytest.fixture(scope="module")
def huggingface(numbered, tmp_path_factory):
    return huggingface_job(numbered, tmp_path_factory.mktemp("huggingface"))


@pytest.fixture(scope="module")
def oldest_huggingface(numbered, tmp_path_factory):
    ranks = huggingface_job(numbered, tmp_path_factory.mktemp("huggingface"), oldest_trainers())
    assert ranks[0]["version"].startswith("4.57.")
    return ranks


@pytest.fixture(scope="module")
def torchdata(numbered, tmp_path_factory):
    if not (path := os.environ.get("SHARDPIPES_TORCHDATA_09")):
        pytest.skip("SHARDPIPES_TORCHDATA_09 names no folder with torchdata 0.9.0, as `make test` does")
    ranks = job("torchdata", numbered, tmp_path_factory.mktemp("torchdata"), path)
    assert ranks[0]["version"].startswith("0.9.0")
    return ranks


def numbers_of(runs, epoch):
    """Without padding, which repeats a whole batch with the same draws."""
    steps = [[step["batch"] for step in run["whole"] if step["epoch"] == epoch] for run in runs]
    assert len(steps[0]) == len(steps[1])
    own = [batch for batches in steps for at, batch in enumerate(batches) if batch not in batches[:at]]
    return [number for batch in own for number, _ in batch]


def assert_resumes_exactly(runs):
    for run in runs:
        assert len(run["resumed"]) >= 4
        for at, steps, *name in run["resumed"]:
            assert steps == run["whole"][at:], f"resumed after {at} steps {name}"


@LENGTHS
@pytest.mark.parametrize(
    "trainer",
    [
        *("accelerate", "lightning", "lightning fabric", "huggingface", "torchdata"),
        *("oldest_lightning", "oldest_lightning fabric", "oldest_huggingface"),
    ],
)
def test_each_sample_once_an_epoch_in_a_new_order_and_exact_resume(trainer, counted, request):
    name, *part = trainer.split()
    runs = [rank[" ".join([*part, f"counted={counted}"])] for rank in request.getfixturevalue(name)]
    orders = [numbers_of(runs, epoch) for epoch in range(3)]
    assert [sorted(order) for order in orders] == [ALL] * 3
    assert len(set(map(tuple, orders))) == 3
    assert_resumes_exactly(runs)


@pytest.mark.parametrize(
    "trainer", ["accelerate", "lightning", "huggingface", "oldest_lightning", "oldest_huggingface"]
)
def test_a_trainer_goes_on_after_a_change(trainer, request):
    ranks = request.getfixturevalue(trainer)
    given = {n for rank in ranks for step in rank["counted=True"]["whole"][:2] for n, _ in step["batch"]}
    runs = [{"whole": rank["changed"]} for rank in ranks]
    assert sorted(numbers_of(runs, 0)) == sorted(set(range(18)) - given) != []
    assert sorted(numbers_of(runs, 1)) == list(range(18))


@pytest.mark.parametrize("trainer", ["accelerate", "lightning", "huggingface"])
def test_a_trainer_goes_on_with_another_row_length_and_exclusions_in_short_epochs(trainer, request):
    runs = [rank["long runs"]["packed"] for rank in request.getfixturevalue(trainer)]
    before = Counter(token for whole, _ in runs for step in whole[:4] for token, _ in step)
    after = Counter(token for _, resumed in runs for step in resumed for token, _ in step)
    assert [len(resumed) for _, resumed in runs] == [5, 5]
    assert (before.total(), after.total()) == (2 * 4 * 2, 2 * 5 * 4)
    assert not after.keys() & {2, 21}
    del after[0]  # a row that was under way has padding in place of an excluded sample
    counts = Counter((before + after).values())
    assert max(counts) == 3  # no token has come twice
    assert counts[3] >= 17  # only the last document of each rank, or an excluded one, may be incomplete


@pytest.mark.parametrize("trainer", ["accelerate", "lightning", "huggingface"])
def test_a_trainer_restores_the_state_of_a_users_stage(trainer, request):
    for rank in request.getfixturevalue(trainer):
        whole, resumed = rank["long runs"]["own state"]
        assert [count for step in whole for count, _ in step] == list(range(1, 19))
        assert resumed == whole[4:]


@pytest.mark.parametrize("trainer", ["accelerate", "lightning"])
def test_a_skip_within_a_trainers_loop_leaves_out_that_batch_alone(trainer, request):
    for rank in request.getfixturevalue(trainer):
        whole = [step["batch"] for step in rank["counted=True"]["whole"] if step["epoch"] == 0]
        assert rank["after a skip"] == whole[:1] + whole[2:]


def test_the_trainer_starts_after_a_skip(huggingface):
    for rank in huggingface:
        assert rank["after a skip"] == [step["batch"] for step in rank["counted=False"]["whole"][1:3]]


@LENGTHS
def test_accelerate_accumulates_and_steps_at_an_epochs_last_batch(accelerate, counted):
    for rank in accelerate:
        for epoch in range(3):
            synced = [
                step["synced"] for step in rank[f"counted={counted}"]["whole"] if step["epoch"] == epoch
            ]
            assert len(synced) > 3
            assert synced == [n % 3 == 0 or n == len(synced) for n in range(1, len(synced) + 1)]


@LENGTHS
def test_accelerate_gathers_each_sample_once(accelerate, counted):
    found = [rank[f"counted={counted}"]["evaluated"] for rank in accelerate]
    assert [sorted(rank["numbers"]) for rank in found] == [ALL, ALL]
    assert found[0]["names"] == [f"{number:05d}" for number in found[0]["numbers"]]
    assert counted or sum(rank["padding"] for rank in found) > 0


def test_accelerate_skips_batches_without_a_state(accelerate):
    for rank in accelerate:
        assert (
            rank["skipped"]
            == [step["batch"] for step in rank["counted=True"]["whole"] if not step["epoch"]][2:]
        )


@VERSIONS
def test_a_second_split_is_refused(accelerate, version, request):
    huggingface = request.getfixturevalue(f"{version}huggingface")
    for message in [*accelerate[0]["split twice"], *accelerate[1]["split twice"], huggingface[0]["plain"]]:
        assert "would split it again" in message


@pytest.mark.parametrize(
    "what",
    [
        "validated counted=True",
        "validated counted=False",
        "validated with defaults counted=True",
        "validated with defaults counted=False",
        "predicted",
        "predicted from a hook",
    ],
)
@VERSIONS
def test_lightning_validates_and_predicts_each_sample_once(version, what, request):
    lightning = request.getfixturevalue(f"{version}lightning")
    assert sorted(lightning[0][what] + lightning[1][what]) == ALL


@VERSIONS
def test_the_trainer_resumes_a_mixture_in_any_epoch(version, request):
    runs = [rank["mixture"] for rank in request.getfixturevalue(f"{version}huggingface")]
    for epoch in range(2):
        counts = Counter(numbers_of(runs, epoch))
        assert [counts[n] for n in (*range(7), *range(18, 23))] == [1] * 7 + [2] * 5
        assert sorted(counts[n] for n in range(7, 18)) == [0] * 7 + [1] * 4
    assert_resumes_exactly(runs)
    assert any(
        runs[0]["whole"][at - 1]["epoch"] == steps[0]["epoch"] == 1 for at, steps in runs[0]["resumed"]
    )


@LENGTHS
@VERSIONS
def test_the_trainer_evaluates_each_sample_once(version, counted, request):
    metrics = request.getfixturevalue(f"{version}huggingface")[0][f"evaluated counted={counted}"]
    assert metrics["eval_numbers"] == ALL
    assert metrics["eval_loss"] == pytest.approx(11)


@pytest.fixture(scope="module")
def model_parallel(numbered, tmp_path_factory):
    return job("model_parallelism", numbered, tmp_path_factory.mktemp("model-parallel"), ranks=4)


@pytest.mark.parametrize(
    "trainer",
    ["lightning counted=True", "lightning counted=False", "fabric", "accelerate", "huggingface"],
)
def test_ranks_that_share_a_model_get_the_same_batches_and_resume_exactly(model_parallel, trainer):
    runs = [rank[trainer] for rank in model_parallel]
    assert (runs[0]["whole"], runs[2]["whole"]) == (runs[1]["whole"], runs[3]["whole"])
    assert [sorted(numbers_of(runs[::2], epoch)) for epoch in range(2)] == [ALL, ALL]
    for run in runs:
        assert run["resumed"] == run["whole"][2:]


@pytest.mark.parametrize("trainer", ["lightning", "fabric"])
def test_ranks_that_all_share_one_model_each_get_all_the_data(model_parallel, trainer):
    found = [rank[f"{trainer} with one model"] for rank in model_parallel]
    assert found == [found[0]] * 4
    assert sorted(found[0]) == ALL


def test_a_bare_pipe_is_refused_where_ranks_share_a_model(model_parallel):
    assert ["share a model" in rank["bare pipe"] for rank in model_parallel] == [True] * 4


def test_a_named_group_takes_precedence_over_the_strategy(model_parallel):
    assert sorted(n for rank in model_parallel for n in rank["named group"]) == ALL


@pytest.mark.parametrize("trainer", ["accelerate", "huggingface"])
def test_metrics_count_the_batches_of_a_shared_model_once(model_parallel, trainer):
    assert [sorted(rank[f"{trainer} metrics"]) for rank in model_parallel] == [ALL] * 4


@pytest.mark.parametrize(
    "pairing",
    [
        "our loader, our services",
        "our loader, their service",
        "their loader, our services",
        "their loader and services",
    ],
)
def test_datapipes_on_workers_and_ranks(torchdata, pairing):
    first, second = (torchdata[0][pairing][epoch] + torchdata[1][pairing][epoch] for epoch in range(2))
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second


def test_an_uneven_datapipe_is_padded(torchdata):
    steps = [rank["uneven datapipe"] for rank in torchdata]
    assert len(steps[0]) == len(steps[1])
    assert sorted(n for rank in steps for n, is_padding in rank if not is_padding) == ALL


def test_torchdatas_loader_needs_no_seed_and_can_pause(torchdata):
    assert [len(rank["unseeded"][0]) for rank in torchdata] == [2, 2]
    assert (
        sorted(n for rank in torchdata for part in rank["unseeded"] for batch in part for n, _ in batch)
        == ALL
    )


@pytest.mark.parametrize("what", ["stateful", "spawned"])
def test_torchs_loaders_split_by_rank(torchdata, what):
    assert sorted(torchdata[0][what] + torchdata[1][what]) == ALL
