import pytest

import shardpipes as sp
from support import epochs, number, samples


@sp.functional_datapipe("times")
def times(pipe, factor):
    return pipe.map(lambda x: x * factor)


@sp.functional_datapipe("running_total")
def running_total(items, start=0):
    for item in items:
        start += item
        yield start


@sp.functional_datapipe("twice_over")
class TwiceOver:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (item for item in self.items for _ in range(2))


@sp.register_graph("numbers")
def numbers(urls, *, limit=3):
    return samples(urls).map(number).header(limit)


@pytest.mark.parametrize("workers", [0, 2])
def test_registered_stages_run_anywhere(workers):
    pipe = sp.from_iterable([1, 2, 3]).times(10).running_total(start=1).twice_over()
    assert epochs(pipe, 1, workers) == [[11, 11, 31, 31, 61, 61]]
    sp.testing.assert_resumable(pipe)


def test_an_error_names_the_registered_stage():
    with pytest.raises(sp.SampleError, match="stage times"):
        list(sp.from_iterable([None]).times(2))


@pytest.mark.parametrize("name", ["map", "times", "peek", "_hidden", "not a name"])
def test_a_taken_or_unusable_stage_name_is_refused(name):
    with pytest.raises(sp.GraphError, match=name):
        sp.functional_datapipe(name)(lambda pipe: pipe)


def test_a_stage_may_be_defined_again_as_in_a_notebook():
    for factor in (2, 3):
        sp.functional_datapipe("again")(lambda pipe, factor=factor: pipe.times(factor))
    assert list(sp.from_iterable([1]).again()) == [3]


def test_a_registered_graph_is_an_ordinary_pipe(numbered):
    assert {"numbers", "image_classification"} <= set(sp.list_graphs())
    assert list(sp.graph("numbers", numbered, limit=4).batch(2)) == [[0, 1], [2, 3]]


def test_misspelt_graphs_and_options_get_a_suggestion(numbered):
    with pytest.raises(sp.GraphError, match="Did you mean 'numbers'"):
        sp.graph("numbrs", numbered)
    with pytest.raises(sp.GraphError, match="Did you mean 'limit'"):
        sp.graph("numbers", numbered, limt=1)


def test_a_built_in_graph_cannot_be_replaced():
    with pytest.raises(sp.GraphError, match="is taken"):
        sp.register_graph("image_classification")(numbers)


def test_the_names_of_built_in_stages_and_graphs_are_taken():
    with pytest.raises(sp.GraphError, match="'load_jsonl' is taken by shardpipes"):
        sp.functional_datapipe("load_jsonl")(lambda pipe: pipe.map(str))
    with pytest.raises(sp.GraphError, match="'conversations' is taken by shardgraphs"):
        sp.register_graph("conversations")(lambda urls: sp.from_iterable(urls))


def test_a_stored_run_goes_on_after_its_own_stage_has_been_renamed():
    def doubled(items):
        for item in items:
            yield 2 * item

    sp.functional_datapipe("earlier_name")(doubled)
    sp.functional_datapipe("later_name")(doubled)
    first, second = (
        sp.DataLoader2(getattr(sp.from_iterable(range(4)), name)()) for name in ("earlier_name", "later_name")
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert list(second) == [2, 4, 6]
