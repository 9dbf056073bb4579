"""A state of the user's own is saved with the loader's, so that a resume need not run the epoch again."""

import json
import random
import warnings
from collections import Counter, OrderedDict, deque
from itertools import islice
from operator import itemgetter

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler
from torchdata import nodes

import shardpipes as sp
from shardpipes._loader.state import restore
from shardpipes._model.state import RankPosition
from support import ROOT, loader, ranked

NUMBERS = sp.from_iterable(range(20))


def state_after(pipe, steps):
    running = loader(pipe)
    list(islice(iterator := iter(running), steps))
    state = json.loads(json.dumps(running.state_dict()))
    return state, [list(iterator), list(running)]


def resumed(pipe, state, workers=0):
    """The rest of the state's epoch, and the epoch after it."""
    with loader(pipe, workers) as running:
        running.load_state_dict(state)
        return [list(running), list(running)]


# scan


def test_scan_resumes_without_calling_its_function_on_earlier_items():
    calls = []
    pipe = NUMBERS.scan(lambda total, n: calls.append(n) or (total + n, [total + n]), 0)
    state, expected = state_after(pipe, 15)
    calls.clear()
    assert resumed(pipe, state) == expected
    assert calls == [*range(15, 20), *range(20)]


@pytest.mark.parametrize("last", [5, None], ids=["a call", "the flush"])
def test_scan_refuses_to_finish_a_call_whose_earlier_inputs_have_changed(last):
    def hold(held, n):
        return ([], [*held, n]) if n == last else ([*held, n], [])

    def without(dropped):
        return NUMBERS.header(6).filter(lambda n: n != dropped).scan(hold, [], flush=list)

    state, _ = state_after(without(0), 2)
    assert resumed(without(0), state)[0] == [3, 4, 5]
    with pytest.raises(sp.StateError, match="not those that it had when the state was saved"):
        resumed(without(4), state)  # it would give 2 again, and never 0


def test_scan_may_edit_its_state_and_give_parts_of_it():
    def keep_last_two(window, n):
        window["items"].append(n)
        del window["items"][:-2]
        return window, [window["items"]]

    pipe = NUMBERS.header(4).scan(keep_last_two, {"items": []}).detshuffle()
    assert sorted(pipe) == sorted(pipe) == [[0], [0, 1], [1, 2], [2, 3]]
    sp.testing.assert_resumable(pipe)


STATES = [
    *(
        None,
        True,
        -(2**100),
        1.5,
        "\udcff",
        b"\0",
        (1, [2, (3,)]),
        {1: 2, (3, 4): None},
        {1, "a"},
        frozenset([2]),
    ),
    *(deque([1], 3), Counter("aab"), OrderedDict(b=1, a=2), np.arange(6, dtype="f2").reshape(2, 3).T),
    *(
        np.float32(2),
        torch.arange(6).view(2, 3).T,
        torch.ones(2, dtype=torch.bfloat16),
        random.Random(0).getstate(),
    ),
]


@pytest.mark.parametrize("value", STATES, ids=lambda value: type(value).__name__)
def test_a_state_comes_back_with_its_types(value):
    pipe = NUMBERS.header(2).scan(lambda own, n: (value, [own]), None)
    [[found], _] = resumed(pipe, state_after(pipe, 1)[0])
    sp.testing.assert_same(found, value)
    assert type(found) is type(value)
    assert getattr(found, "maxlen", None) == getattr(value, "maxlen", None)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda own, n: (object(), [n]), sp.SampleError, "the type object cannot be saved in a state"),
        (lambda own, n: [own, n], sp.GraphError, r"the pair \(state, items\), not list"),
        (lambda own, n: (own, {"n": n}), sp.GraphError, r"not dict. Use \[item\]"),
        (lambda own, n: (own, n), sp.GraphError, "in a list, not int"),
        (lambda own, n: (own, [1 / n]), sp.SampleError, "ZeroDivisionError"),
    ],
)
def test_scan_names_the_item_in_its_errors(fn, error, message):
    with pytest.raises(error, match=rf"stage scan\(<lambda>\), key '0'.*{message}"):
        list(NUMBERS.scan(fn, 0))


def test_scan_refuses_a_first_state_that_cannot_be_saved():
    with pytest.raises(sp.GraphError, match="init cannot be used: .* Random cannot be saved"):
        NUMBERS.scan(print, random.Random())


def test_scan_notices_a_function_that_now_gives_other_items_for_a_partly_given_input():
    state, _ = state_after(NUMBERS.scan(lambda own, n: (own, [n] * 3), 0), 4)
    with pytest.raises(sp.StateError, match="stage scan"):
        resumed(NUMBERS.scan(lambda own, n: (own, [n] * 4), 0), state)


def test_scan_goes_on_after_a_resize():
    pipe = NUMBERS.sharding_filter().scan(lambda total, n: (total + n, [(n, total + n)]), 0)
    given, states = [], []
    for rank in range(2):
        given += islice(running := ranked(pipe, rank, 2), 3)
        states.append(running.state_dict())
    for rank in range(3):
        (running := ranked(pipe, rank, 3)).load_state_dict(states)
        given += running
    assert sorted(given) == [(n, sum(range(n % 2, n + 1, 2))) for n in range(20)]


# Objects with state_dict


class Counting:
    """A source that starts its next pass, and no later one, at a loaded state."""

    def __init__(self, length=20):
        self.length, self.given, self.start, self.made = length, 0, 0, []

    def __iter__(self):
        start, self.start = self.start, 0
        for n in range(start, self.length):
            self.given = n + 1
            self.made.append(n)
            yield n, random.random()

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


class Sticky(Counting):
    """Every later pass starts at the loaded state too, as with Hugging Face's datasets."""

    def __iter__(self):
        start = self.start
        iterator = super().__iter__()
        for item in iterator:
            self.start = start
            yield item


class OneBehind(Counting):
    def state_dict(self):
        return {"given": max(self.given - 1, 0)}


class CannotLoad(Counting):
    def load_state_dict(self, state):
        raise NotImplementedError


class FloatsOneBehind(OneBehind):
    """Its items cannot be told apart by a digest, so only its state shows that it is in the wrong place."""

    def __iter__(self):
        return (n + 0.5 for n, _ in super().__iter__())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Counting, Sticky])
def test_a_source_resumes_through_its_own_state(kind, workers):
    state, expected = state_after(sp.from_iterable(kind()), 15)
    source = kind()
    with warnings.catch_warnings(action="error"):
        assert resumed(sp.from_iterable(source), state, workers) == expected
    assert workers or source.made[:6] == list(range(14, 20))


@pytest.mark.parametrize("kind", [OneBehind, CannotLoad, FloatsOneBehind])
def test_a_source_whose_state_is_wrong_is_read_again_with_a_warning(kind):
    state, expected = state_after(sp.from_iterable(kind()), 15)
    with pytest.warns(UserWarning, match="did not go on where it was"):
        assert resumed(sp.from_iterable(kind()), state) == expected


@pytest.mark.parametrize(
    ("own", "reason"), [(object(), "cannot be saved"), (bytes(300_000), "the limit is")], ids=[0, 1]
)
def test_a_state_that_cannot_be_saved_is_warned_of_and_the_source_is_read_again(own, reason):
    source = Counting()
    source.state_dict = lambda: own
    with pytest.warns(UserWarning, match=f"state_dict.. is not saved.*{reason}"):
        sp.testing.assert_resumable(sp.from_iterable(source).header(4))


def test_a_state_that_never_changes_is_not_taken_for_a_position():
    source = FloatsOneBehind()
    source.state_dict = lambda: {"given": 0}
    sp.testing.assert_resumable(sp.from_iterable(source).header(5))


def test_a_stateful_source_is_resumable_behind_a_shuffle():
    pipe = sp.from_iterable(Counting()).detshuffle(2).batch(3)
    sp.testing.assert_resumable(pipe, resume_service=sp.MultiProcessingReadingService(1))


class CountsEpochs:
    """A source whose items depend on how many passes it has finished."""

    def __init__(self, saves_position):
        self.epoch, self.position, self.saves_position = 0, 0, saves_position

    def __iter__(self):
        self.position *= self.saves_position
        while self.position < 6:
            self.position += 1
            yield 100 * self.epoch + self.position
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return self.epoch, self.position * self.saves_position

    def load_state_dict(self, state):
        self.epoch, self.position = state


class NumbersItems:
    """A stage that goes on counting from one epoch to the next."""

    total = 0

    def __call__(self, items):
        for _ in items:
            self.total += 1
            yield self.total

    def state_dict(self):
        return self.total

    def load_state_dict(self, state):
        self.total = state


class CountsAtTheStart:
    """A source that counts a pass as it begins, and starts afresh unless a state has just been loaded."""

    epoch, position, is_loaded = 0, 0, False

    def __iter__(self):
        if not self.is_loaded:
            self.epoch, self.position = self.epoch + 1, 0
        self.is_loaded = False
        while self.position < 4:
            self.position += 1
            yield 100 * self.epoch + self.position

    def state_dict(self):
        return self.epoch, self.position

    def load_state_dict(self, state):
        (self.epoch, self.position), self.is_loaded = state, True


class NumbersEachPass(NumbersItems):
    """A stage that counts from 0 in each pass, unless a state has just been loaded."""

    is_loaded = False

    def __call__(self, items):
        self.total, self.is_loaded = self.total * self.is_loaded, False
        yield from super().__call__(items)

    def load_state_dict(self, state):
        self.total, self.is_loaded = state, True


OBJECTS = {
    "a position and an epoch": lambda: sp.from_iterable(CountsEpochs(True)),
    "an epoch alone": lambda: sp.from_iterable(CountsEpochs(False)),
    "an epoch that counts from its start": lambda: sp.from_iterable(CountsAtTheStart()),
    "a source that keeps to a loaded state": lambda: sp.from_iterable(Sticky(5)).map(itemgetter(0)),
    "a source that keeps nothing": lambda: sp.from_iterable(Counting(5)).map(itemgetter(0)),
    "a node": lambda: sp.from_iterable(nodes.SamplerWrapper(DistributedSampler(range(5), 1, 0))),
    "a stage": lambda: NUMBERS.header(4).compose(NumbersItems()),
    "a stage that keeps nothing": lambda: NUMBERS.header(4).compose(NumbersEachPass()),
}
LATER_STAGES = {
    "nothing": lambda make: make(),
    "a shuffle": lambda make: make().detshuffle(3).batch(2),
    "a whole shuffle": lambda make: make().detshuffle(),
    "compose": lambda make: make().compose(iter),
    "flatmap": lambda make: make().flatmap(lambda n: [n, -n]).batch(3),
    "concat": lambda make: make().concat(make()).batch(2),
    "one object twice": lambda make: (pipe := make()).concat(pipe.detshuffle()).batch(2),
    "one object twice, shuffled whole": lambda make: (pipe := make()).concat(pipe).detshuffle().batch(3),
    "mux": lambda make: make().mux(NUMBERS.header(9), make()).batch(3),
    "zip": lambda make: make().zip(NUMBERS.header(3)),
    "pack": lambda make: (
        make().map(lambda n: [n] * 3).pack(7, window=3).map(lambda row: row["input_ids"].tolist())
    ),
    "with_epoch": lambda make: make().with_epoch(7),
    "one item": lambda make: make().header(1),
    "laps and compose": lambda make: make().cycle(2).compose(iter).batch(3),
    "laps and a shuffle": lambda make: make().concat(make()).cycle(2).detshuffle(2).batch(4),
    "a whole shuffle in laps": lambda make: make().detshuffle().cycle(2).batch(3),
}


@pytest.mark.parametrize("later", LATER_STAGES)
@pytest.mark.parametrize("name", OBJECTS)
def test_a_state_that_lasts_from_epoch_to_epoch_resumes_at_every_place(name, later):
    def new_pipe():
        return LATER_STAGES[later](OBJECTS[name])

    running, whole, saved = loader(new_pipe()), [], []
    for epoch in range(3):
        running.set_epoch(epoch)
        saved.append((len(whole), running.state_dict()))
        for item in running:
            whole.append(item)
            saved.append((len(whole), running.state_dict()))
        saved.append((len(whole), running.state_dict()))
    as_a_list = LATER_STAGES[later](lambda: sp.from_iterable(list(OBJECTS[name]())))
    assert len(whole) > 2 * len(list(as_a_list))
    for number, (given, state) in enumerate(saved):
        has_workers = number == 4 and name == "a position and an epoch"
        with loader(new_pipe(), int(has_workers)) as again, warnings.catch_warnings(action="error"):
            again.load_state_dict(json.loads(json.dumps(state)))
            rest = []
            # A trainer that has had an epoch's last batch may go straight on to the next epoch.
            is_at_end = not state["finished"] and state["step"] and saved[number + 1][1]["finished"]
            for epoch in range(again.epoch + bool(is_at_end and number % 2), 3):
                again.set_epoch(epoch)
                rest += again
        assert rest == whole[given:], f"after {given} items"


@pytest.mark.parametrize("later", ["concat", "laps and a shuffle", "a whole shuffle in laps"])
def test_the_notes_about_objects_do_not_show_how_far_workers_have_read_ahead(later):
    def states(service):
        pipe = LATER_STAGES[later](lambda: sp.from_iterable(CountsEpochs(True)).map(abs)).map(str)
        with sp.DataLoader2(pipe, reading_service=service) as running:
            return [running.state_dict() for _ in range(2) for _ in running]

    assert states(sp.ThreadedReadingService(2)) == states(None)


def test_an_object_makes_a_new_pass_for_a_later_part_of_a_concat():
    pipe = sp.from_iterable(CountsAtTheStart())
    assert list(loader(pipe.concat(pipe))) == [101, 102, 103, 104, 201, 202, 203, 204]


@pytest.mark.parametrize(
    "later",
    [
        lambda pairs: pairs,
        lambda pairs: pairs.map(tuple).header(99),
        lambda pairs: pairs.map_batches(list, 2).header(99),
    ],
    ids=["nothing", "workers", "chunks"],
)
@pytest.mark.parametrize("make", [CountsAtTheStart, lambda: Counting(9)])
def test_branches_that_read_an_object_side_by_side_get_the_same_pass_on_any_service(make, later):
    def pairs_and_states(service):
        pipe = sp.from_iterable(make()).filter(bool)
        with sp.DataLoader2(later(pipe.zip(pipe)), reading_service=service) as running:
            return [(pair, running.state_dict()) for pair in running]

    in_process = pairs_and_states(None)
    assert [pair for pair, _ in in_process] == [(item, item) for item in loader(sp.from_iterable(make()))]
    assert pairs_and_states(sp.ThreadedReadingService(2)) == in_process


def test_what_the_program_does_to_its_object_between_epochs_is_not_undone():
    def epochs_from(state):
        source = CountsEpochs(True)
        running = loader(NUMBERS.header(2).concat(sp.from_iterable(source)))
        if state:
            running.load_state_dict(state)
        for epoch in range(running.epoch, 3):
            running.set_epoch(epoch)
            source.epoch = 7 * epoch
            yield from ((item, running.state_dict()) for item in running)
            yield None, running.state_dict()

    whole = list(epochs_from(None))
    for at in 8, 9:  # between two epochs, and before the object has begun the second
        assert [item for item, _ in epochs_from(whole[at][1])] == [item for item, _ in whole[at + 1 :]]


class HidesANewEpoch:
    """As with Hugging Face's datasets, `set_epoch` shows in the state only once a pass has begun."""

    epoch, state, loaded = 0, (0, 0), (None, 0)

    def __iter__(self):
        self.state = self.loaded if self.loaded[0] == self.epoch else (self.epoch, 0)
        for position in range(self.state[1], 12):
            self.state = self.epoch, position + 1
            yield 100 * self.epoch + position

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.loaded = state


@pytest.mark.filterwarnings("ignore:Your own sources and stages may start without")
@pytest.mark.parametrize("rank", range(3))
def test_a_failed_attempt_to_end_the_earlier_epoch_takes_no_item_from_the_next(rank):
    def new_loader(source):
        return ranked(sp.from_iterable(source).map(abs).sharding_filter(), rank, 3)

    first, again = new_loader(HidesANewEpoch()), new_loader(source := HidesANewEpoch())
    assert list(first) == list(range(rank, 12, 3))
    again.load_state_dict(first.state_dict())
    source.epoch = 1
    assert list(again) == list(range(100 + rank, 112, 3))


def test_assert_resumable_finds_what_a_state_leaves_out():
    class Forgetful(CountsEpochs):
        def state_dict(self):
            return self.position

        def load_state_dict(self, state):
            self.position = state

        def __iter__(self):
            return (n + 0.5 for n in super().__iter__())

    sp.testing.assert_resumable(sp.from_iterable(CountsEpochs(True)).compose(iter))
    with pytest.raises(AssertionError, match="3.5 is not 103.5"):
        sp.testing.assert_resumable(sp.from_iterable(Forgetful(True)))


def test_a_rank_whose_position_lacks_its_objects_state_refuses_it():
    first, second = (
        ranked(sp.from_iterable(CountsEpochs(True)).sharding_filter(), rank, 2) for rank in range(2)
    )
    first.set_epoch(1)
    next(iter(first))
    position = restore(first.state_dict()).position
    unpublished = position._replace(rank_positions={**position.rank_positions, 1: RankPosition(steps=1)})
    state = first._loader._writer.save(unpublished, first._loader.session.ranks, is_own=False)
    with pytest.raises(sp.StateError, match="before rank 1 had taken a step"):
        second.load_state_dict(state)


def test_a_lasting_state_is_restored_before_a_skip_into_the_next_epoch():
    first, second = (loader(sp.from_iterable(CountsEpochs(True))) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    second.skip(4)
    assert list(second) == [105, 106]


class RunningSum:
    def __init__(self, items, rng):
        self.items, self.rng, self.total = items, rng, 0

    def __iter__(self):
        for n in self.items:
            self.total += n
            if n % 3:
                yield self.total, self.rng.random(), random.random()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_a_stage_resumes_through_its_own_state_with_its_input_and_its_generators():
    taken = []
    pipe = NUMBERS.map(lambda n: taken.append(n) or n).compose(RunningSum)
    state, expected = state_after(pipe, 10)
    taken.clear()
    with warnings.catch_warnings(action="error"):
        assert resumed(pipe, state) == expected
        assert taken[:6] == list(range(14, 20))
        sp.testing.assert_resumable(pipe, resume_service=sp.MultiProcessingReadingService(1))


def test_a_stage_whose_state_lacks_its_buffer_is_run_again():
    class Pack(RunningSum):
        def __iter__(self):
            buffer = []
            for n in self.items:
                buffer += [n] * 4
                if len(buffer) >= 5:
                    self.total += 1
                    yield buffer[:5]
                    del buffer[:5]

    state, expected = state_after(NUMBERS.compose(Pack), 3)
    with pytest.warns(UserWarning, match="any buffer"):
        assert resumed(NUMBERS.compose(Pack), state) == expected


def test_the_weights_of_a_model_are_not_saved():
    class Scale(torch.nn.Linear):
        def forward(self, items):
            return (n * self.weight.item() for n in items)

    state, _ = state_after(NUMBERS.compose(Scale(1, 1)), 5)
    [rest, whole] = resumed(NUMBERS.compose(Scale(1, 1)), state)
    assert rest == whole[5:]


# Map-style datasets


class Augmenting(torch.utils.data.Dataset):
    def __init__(self, labels=range(1000)):
        self.labels, self.read = labels, []

    def __getitem__(self, index):
        self.read.append(index)
        return self.labels[index], random.random()

    def __len__(self):
        return len(self.labels)


class InOrder:
    """How the first release read a dataset."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self)))

    def __len__(self):
        return len(self.dataset)


def shuffled_and_split(source):
    return (
        sp.from_iterable(source).detshuffle().sharding_filter().map(lambda x, rng: (x, rng.random())).batch(4)
    )


def test_a_dataset_is_shuffled_and_split_by_index():
    dataset = Augmenting()
    given = sum(islice(ranked(shuffled_and_split(dataset), 1, 8), 3), [])
    assert dataset.read == [label for (label, _), _ in given]


def test_a_state_of_the_first_release_resumes_a_dataset():
    class Drawing(Augmenting):
        def __getitem__(self, index):
            return index, random.randrange(100)

    golden = json.loads((ROOT / "tests" / "golden" / "dataset-v1.json").read_text())
    pipe = sp.from_iterable(Drawing(range(12))).detshuffle(3).sharding_filter().batch(2)
    assert json.loads(json.dumps(resumed(pipe, golden["state"])[0])) == golden["rest"]


def test_a_dataset_gives_the_items_that_it_did_when_it_was_read_in_order():
    earlier, now = (
        shuffled_and_split(InOrder(Augmenting(range(50)))),
        shuffled_and_split(Augmenting(range(50))),
    )
    assert list(ranked(now, 1, 3)) == list(ranked(earlier, 1, 3))


def test_a_dataset_in_another_order_is_noticed():
    state, _ = state_after(sp.from_iterable(Augmenting(range(50))).detshuffle(), 9)
    with pytest.raises(sp.StateError, match="The data has changed"):
        resumed(sp.from_iterable(Augmenting(range(49, -1, -1))).detshuffle(), state)
