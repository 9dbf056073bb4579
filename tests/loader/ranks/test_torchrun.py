"""Real jobs on gloo. Each job runs many cases, since starting one takes seconds."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from loader.ranks.graphs import build, numbers
from row_files import numbered_files
from support import ROOT, epochs, numbered_shards, plain_torchrun, torchrun

SIZES = [13, 2, 0, 21, 5, 9]
EVERY = list(range(sum(SIZES)))


def job(script, ranks, data, out, *arguments, dies=False):
    result = torchrun(ranks, ROOT / "tests/loader/ranks/job.py", script, data, out, *arguments)
    assert ("SIGKILL" in result.stderr) if dies else result.returncode == 0, result.stderr
    return [json.loads((out / f"{script}-{rank}.json").read_text()) for rank in range(ranks)]


def real(steps_by_rank):
    return [batch for steps in steps_by_rank for batch, is_padding in steps if not is_padding]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered_shards(tmp_path_factory.mktemp("data"), SIZES)


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, data, tmp_path_factory):
    return job("epochs", request.param, data, tmp_path_factory.mktemp("out"))


def of(ranks, case):
    return [rank[case] for rank in ranks]


@pytest.mark.parametrize("kind", ["counted", "uncounted", "one shard", "by sample", "mixture", "skip"])
def test_an_epoch_is_what_one_process_reads_in_equal_steps(ranks, data, kind):
    for epoch, alone in enumerate(epochs(build(kind, data))):
        steps = [both[epoch] for both in of(ranks, kind)]
        assert sorted(sum(real(steps), [])) == sorted(sum(alone, []))
        assert {len(own) for own in steps} == {max(len(real([own])) for own in steps)}
        for own in steps:  # padding repeats the rank's batches from the start
            assert [batch for batch, _ in own] == (real([own]) * len(own))[: len(own)]
    fewest = min(len(real([both[0]])) for both in of(ranks, kind))
    assert of(ranks, f"{kind} drop") == [both[0][:fewest] for both in of(ranks, kind)]


@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("kind", ["counted", "uncounted", "skip"])
def test_all_ranks_skip_the_same_steps_and_resume_after_them_from_one_state(ranks, kind, count):
    for rank in ranks:
        for uneven, whole in ("pad", rank[kind][0]), ("drop", rank[f"{kind} drop"]):
            rest = whole[2 + count :]
            assert rank[f"{kind} {uneven} skipping {count}"] == [whole[:2] + rest, rest]


def test_the_length_includes_padding(ranks):
    assert of(ranks, "length") == [[len(ranks[0]["counted"][0]), len(ranks[0]["counted drop"])]] * len(ranks)


def test_a_plain_loop_evaluates_each_sample_once(ranks):
    assert sorted(n for batches in of(ranks, "evaluated") for batch in batches for n in batch) == EVERY


def test_a_language_model_gets_the_same_data_on_four_ranks_and_on_two_and_then_four(tmp_path):
    for name in "web", "code":
        numbered_files(
            tmp_path / name, "jsonl", [90, 70, 80], lambda n, name=name: f"{name}{n} " * (1 + n % 4)
        )
    two, four = (job("language_model", ranks, tmp_path, tmp_path) for ranks in (2, 4))

    def steps(ranks, case):
        return [sorted(sum(rows, [])) for rows in zip(*(rank[case]["rows"] for rank in ranks), strict=True)]

    assert steps(two, "fresh") + steps(four, "resumed") == steps(four, "fresh")
    assert list(map(len, steps(four, "fresh"))) == [8] * 9
    assert four[0]["resumed"]["bias"] == pytest.approx(four[0]["fresh"]["bias"], abs=1e-5)
    assert four[0]["fresh"]["bias"] != pytest.approx(two[0]["fresh"]["bias"], abs=1e-2)
    assert all(set() < set(rank["changed"]["read"]) <= set(rank["changed"]["own"]) for rank in four)


def test_a_job_opens_each_remote_parquet_file_once_for_its_count(web, tmp_path):
    numbered_files(tmp_path, "parquet", [300, 400, 500])

    def footers_read(ranks):
        web.requests.clear()
        (out := tmp_path / str(ranks)).mkdir(exist_ok=True)
        assert of(job("counts", ranks, f"{web.url}/00{{0..2}}.parquet", out), "length") == [1200] * ranks
        return sum(request.size > 4096 for request in web.requests)  # listing reads the first bytes too

    assert footers_read(1) == footers_read(3) > 0
    assert footers_read(1) == 0  # the counts are in its cache


def test_allow_leaves_the_steps_uneven(ranks):
    assert numbers(real(of(ranks, "allow"))) == EVERY
    assert len({len(steps) for steps in of(ranks, "allow")}) > 1


@pytest.mark.parametrize("case", ["empty by data", "empty by rank"])
def test_a_rank_that_a_filter_empties_borrows_marked_batches(ranks, case):
    steps = of(ranks, case)
    assert {is_padding for _, is_padding in steps[1]} == {True}
    assert len(numbers(real(steps))) == len(set(numbers(real(steps)))) > 6
    assert "shardpipes index" in ranks[1][f"{case} warnings"][0]
    assert of(ranks, f"{case} drop") == [own[:1] for own in steps]


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_looks_on_rank_0_and_a_break_disturb_nothing(ranks, uneven):
    for rank in ranks:
        broken, first, second = rank[f"looks {uneven}"]
        assert first == (rank["uncounted"][0] if uneven == "pad" else rank["uncounted drop"])
        assert broken == first[:2]
        assert second == rank["uncounted"][1][: len(second)] != []


def test_validation_on_rank_0_alone(ranks):
    assert numbers(real([ranks[0]["alone"]])) == ranks[0]["alone unsplit"] == EVERY


def test_distributed_validation_gives_the_metric_of_one_process(ranks):
    assert of(ranks, "metric") == [[sum(n**2 for n in EVERY), len(EVERY)]] * len(ranks)


def test_a_group_splits_among_its_own_ranks(ranks):
    steps = of(ranks, "group")
    assert numbers(real([steps[0], steps[-1]])) == EVERY
    assert all(numbers(real([alone])) == EVERY for alone in steps[1:-1])


def test_sibling_groups_that_share_a_store_take_their_own_numbers_of_steps(data, tmp_path):
    steps = of(job("siblings", 4, data, tmp_path), "steps")
    assert numbers(real(steps[:2])) == EVERY
    assert numbers(real(steps[2:])) == EVERY[::3]
    for pair in (steps[:2], steps[2:]):
        assert [len(own) for own in pair] == [max(len(real([own])) for own in pair)] * 2


@pytest.fixture(scope="module")
def faults(data, tmp_path_factory):
    """These jobs mostly wait for timeouts, so they run side by side."""
    with ThreadPoolExecutor() as pool:
        return {n: pool.submit(job, "faults", n, data, tmp_path_factory.mktemp("faults")) for n in (2, 3)}


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_that_disagree_or_die_give_a_clear_error(faults, count):
    first, second, *_ = faults[count].result()
    for kind in ("counted", "uncounted"):
        assert re.match(
            "StateError: Rank 0 .* rank 1 did not start.* seed is 11, not 10", first[f"{kind} seed"]
        )
        assert "its seed is 10, not 11" in second[f"{kind} seed"]
        assert "its epoch is 5, not 0" in first[f"{kind} epoch"]
    assert "number of shards changed from 1 to 6" in first["data"]
    assert "its first step (from a loaded state) is 0, not 1" in first["state"]
    assert "did not start" in first["endless"]
    assert "other items on this rank than on another" in f"{first['items']} {second['items']}"
    assert "DistributedReadingService(rank=0, world_size=1)" in first["alone"]
    assert re.match(r"WorkerError: Rank 0 is in epoch 0, .*ranks? 1\b", first["killed"])


def test_after_sigkill_every_rank_goes_on_exactly_from_any_state_of_rank_0(data, tmp_path):
    unbroken = job("killed", 3, data, tmp_path, dies=True)
    for before, after in zip(unbroken, job("resumed", 3, data, tmp_path), strict=True):
        assert set(after) == {"counted", "uncounted", "mixture", "resample", "skip"}
        for kind, seen in before.items():
            assert len(after[kind]) == len(seen) + 3
            starts = {}  # how many steps come before each epoch
            for done, epoch, _ in after[kind]:
                starts.setdefault(epoch, done if epoch else 0)
            for done, epoch, rest in after[kind]:
                assert rest == seen[done : starts.get(epoch + 2, len(seen))]


def test_from_4_to_3_to_8_ranks_an_epoch_is_still_every_sample_once(tmp_path):
    data = numbered_shards(tmp_path / "data", [31, 2, 0, 44, 17, 26])
    jobs = [job("resized", ranks, data, tmp_path, steps) for ranks, steps in [(4, 3), (3, 2), (8, 0)]]
    for kind in ("counted", "uncounted", "mixture", "skip", "by sample"):
        batches = [real(of(ranks, kind)) for ranks in jobs]
        assert all(batches)
        assert sorted(sum(sum(batches, []), [])) == sorted(sum(build(kind, data), []))


def test_from_3_ranks_to_2_with_half_the_batch_a_shard_removed_and_a_source_added(tmp_path):
    data = numbered_shards(tmp_path / "data", [31, 22, 27, 9, 11])
    before = job("changed", 3, data, tmp_path)
    after = job("changed", 2, data, tmp_path)
    for way in "torch", "dcp":
        given, rest = (sum(real(of(ranks, way)), []) for ranks in (before, after))
        assert len(set(given)) == 36
        assert sorted(rest) == sorted(set(range(100)) - set(range(31, 53)) - set(given))
        assert len(set(map(len, of(after, way)))) == 1
        assert of(after, f"{way} again") == [steps[4:] for steps in of(after, way)]
    assert sorted(sum(real(of(before + after, "carry")), [])) == list(range(100))
    for stage in "pack", "scan":  # these also exclude the last sample on resume
        tokens = [token for row in real(of(before + after, stage)) for token in row if token]
        assert sorted(tokens) == sorted([*range(1, 100)] * 3)


def test_the_example_resumes_to_the_same_weights_and_validates_as_one_process(pictures, tmp_path):
    def run(ranks, name, *options, launch=torchrun):
        arguments = (
            pictures,
            pictures,
            "--checkpoint",
            tmp_path / name,
            "--batch-size",
            4,
            "--workers",
            1,
            *options,
        )
        result = launch(ranks, ROOT / "docs/examples/ddp.py", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    unbroken = run(2, "a.pt")
    assert re.fullmatch(r"epoch 1: validation loss \d\.\d{4} on 30 images", unbroken[-1])
    run(2, "b.pt", "--stop-after", 6, launch=plain_torchrun)
    assert run(2, "b.pt") == unbroken[1:]
    assert run(1, "a.pt", "--validate-only")[0].endswith(unbroken[-1].removeprefix("epoch 1"))
