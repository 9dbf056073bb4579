"""A graph that cannot be right says so, and names the stage and the cure."""

import itertools
import warnings
from itertools import islice

import pytest

import shardpipes as sp
from support import loader, numbered_shards, ranked, samples, write_tar

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

N = sp.from_iterable(range(8))
SPLIT = N.sharding_filter()


def read(pipe, workers=0):
    with loader(pipe, workers) as running:
        return list(running)


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (SPLIT.concat(N), "stage concat: its input number 2"),
        (N.mux(SPLIT).batch(2), "stage mux: its input number 1"),
        (SPLIT.zip(SPLIT.concat(SPLIT, N)), "stage concat: its input number 3"),
        (SPLIT.zip(N.cycle()), "stage zip: its input number 2"),
        (N.resample(4).zip(N), "stage zip: its input number 2"),
    ],
)
def test_a_branch_that_is_not_split(pipe, message):
    with pytest.raises(sp.GraphError, match=f"{message} is not split.*sharding_filter.*replicate"):
        list(ranked(pipe, 0, 2))
    assert read(pipe) == list(pipe)


@pytest.mark.parametrize(
    "pipe", [N.concat(N).sharding_filter(), SPLIT.concat(SPLIT), SPLIT.zip(N.cycle().replicate())]
)
def test_branches_that_are_split_or_need_not_be(pipe):
    assert len(list(ranked(pipe, 0, 2))) == len(list(pipe)) // 2


def test_every_rank_gets_all_of_a_replicated_branch():
    assert [list(ranked(SPLIT.concat(N.header(2).replicate()), rank, 2)) for rank in range(2)] == [
        [0, 2, 4, 6, 0, 1],
        [1, 3, 5, 7, 0, 1],
    ]
    assert list(ranked(N.replicate().batch(8), 1, 2)) == [list(range(8))]
    with pytest.raises(sp.GraphError, match="no sharding_filter.*replicate"):
        list(ranked(N.batch(8), 1, 2))


def test_two_branches_that_resample_with_one_seed_draw_differently():
    left, right = sp.from_iterable(range(10**6)), sp.from_iterable(range(10**6))
    assert len(set(left.resample(20).concat(right.resample(20).map(abs)))) == 40


def test_a_seed_gives_other_draws_and_zipping_one_pipe_with_itself_gives_the_same():
    drawn = sp.from_iterable(range(1000)).resample(20)
    assert all(one == other for one, other in drawn.zip(drawn))
    assert all(one != other for one, other in drawn.zip(sp.from_iterable(range(1000)).resample(20, seed=1)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{"fields": {"lable": "cls"}}, {"only": ["txt", "lable;labl"]}])
@pytest.mark.parametrize("shape", [lambda pipe: pipe, lambda pipe: pipe.batch(4)], ids=["samples", "batches"])
def test_a_field_that_no_sample_has(workers, options, shape):
    pipe = sp.from_iterable([{"label": b"7", "txt": b"a"}] * 9).decode(**options)
    with pytest.warns(UserWarning, match="stage decode: .*'lable.* none of 9 samples.*Did you mean 'label'"):
        read(shape(pipe), workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_misspelt_field_is_noticed_in_an_epoch_that_a_later_stage_ends(workers):
    pipe = sp.from_iterable([{"label": b"7"}]).cycle().decode(only="lable").with_epoch(50)
    with pytest.warns(UserWarning, match="Did you mean 'label'"):
        read(pipe, workers)
    assert len(pipe.peek(3)) == 3  # too few to judge by


def test_a_rank_with_nothing_to_repeat_is_told_why():
    with pytest.raises(sp.SampleError, match="rank 1 of 2 has been empty.*sharding_filter after"):
        list(ranked(SPLIT.filter(lambda n: n % 2 == 0).with_epoch(3), 1, 2))


def test_a_whole_shuffle_of_a_stream_that_compose_does_not_end():
    with pytest.raises(UserWarning, match="stage detshuffle: .*header"):
        N.cycle().compose(iter, seed=False).detshuffle().peek()


def test_a_misspelt_field_is_noticed_early_in_an_endless_stream():
    pipe = sp.from_iterable([{"label": b"7"}]).cycle().decode(fields={"lable": "cls"})
    with pytest.warns(UserWarning, match="none of 1,000 samples"):
        list(islice(pipe, 1000))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_field_that_only_one_sample_has_is_in_order(workers):
    pipe = sp.from_iterable([{}] * 300 + [{"mask": b"1"}]).decode(fields={"depth;mask": "cls"})
    assert read(pipe.batch(7), workers)[-1][-1] == {"mask": 1}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stage_through_which_nothing_passes(tmp_path, workers):
    data = numbered_shards(tmp_path / "data", [5])
    other = write_tar(tmp_path / "000.tar", [("other.note", b"")])
    stages = {
        r"filter\(<lambda>\): it was given 5 items.*still bytes": samples(data).filter(
            lambda s: s["cls"] == 3
        ),
        r"flatmap\(<lambda>\): it was given 8 items": N.flatmap(lambda n: []),
        "pack: it was given 8 items.*no tokens": N.map(lambda n: []).pack(4),
        "join: it was given 5 items.*a pair": samples(data).join(other, missing="skip"),
        "slice: it starts at item 9, and its input ends after 8": N.slice(9, None),
        "batch: it was given 8 items.*drop_last=False": N.batch(9, drop_last=True),
    }
    for message, pipe in stages.items():
        with pytest.warns(UserWarning, match=f"stage {message}"):
            assert read(pipe, workers) == []
        with pytest.warns(UserWarning, match=f"stage {message}"):
            assert list(pipe) == []


def test_a_filter_that_passes_nothing_more_after_a_resume_is_in_order():
    first, second = (loader(N.filter(lambda n: n < 2)) for _ in range(2))
    assert list(islice(first, 2)) == [0, 1]
    second.load_state_dict(first.state_dict())
    assert list(second) == []


@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_an_endless_stream_of_empty_documents(method):
    with pytest.raises(sp.SampleError, match="stage pack: nothing passed .* no tokens"):
        sp.from_iterable([[]]).cycle().pack(8, method=method).peek()


def test_an_endless_join_that_finds_no_partner(tmp_path, caplog):
    caplog.set_level("ERROR", "shardpipes")
    data = numbered_shards(tmp_path / "data", [500])
    other = write_tar(tmp_path / "000.tar", [("other.note", b"")])
    with pytest.raises(sp.SampleError, match="stage join: nothing passed"):
        sp.list_shards(data).resample().load_tar().group_by_key().join(other, missing="skip").peek()


class Endless:
    def __iter__(self):
        return itertools.count()


@pytest.mark.parametrize(
    "pipe",
    [
        N.cycle().compose(lambda items: (n for n in items if n < 0), seed=False),
        sp.from_iterable(Endless()).filter(lambda n: n < 0, seed=False),
    ],
    ids=["compose", "iterable"],
)
def test_a_stream_that_may_be_endless_and_gives_nothing_is_warned_of(pipe):
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises((UserWarning, sp.SampleError), match="nothing has passed"),
    ):
        pipe.peek()
