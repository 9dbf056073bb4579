"""`device=` and `pin_memory=` reach every tensor of a batch, and damage nothing around them."""

from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import shardpipes as sp

ONES = torch.ones(2)
Mail = namedtuple("Mail", "tensor to")


def placed(value, **options):
    [result] = sp.DataLoader2(sp.from_iterable([0]).map(lambda _: value), **{"device": "meta", **options})
    return result


def with_label(base):
    class Labelled(base):
        def __new__(cls, label, contents):
            return base.__new__(cls, contents)

        def __init__(self, label, contents):
            if base is not tuple:
                super().__init__(contents)
            self.label, self.extra = label, ONES

    return Labelled


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("it is read-only")

    update = __setitem__


class WithAttributes(dict):
    __getattr__ = dict.__getitem__


class OwnAttributes(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


class Wrapper(MutableMapping):
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


@dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor
    never_set: int = field(init=False, repr=False, compare=False)


BY_KEY = [OrderedDict, UserDict, Counter, ReadOnly, Wrapper, lambda parts: defaultdict(list, parts)]
BY_INDEX = [deque, UserList, lambda parts: Mail(*parts, "me"), lambda parts: parts[0].max(0)]
BY_ATTRIBUTE = [WithAttributes, OwnAttributes, SimpleNamespace, Slotted]
CONTAINERS = [
    *[(make({"x": ONES}), lambda value: value["x"]) for make in BY_KEY],
    *[(make([ONES]), lambda value: value[0]) for make in BY_INDEX],
    *[(make(x=ONES), lambda value: value.x) for make in BY_ATTRIBUTE],
]


@pytest.mark.parametrize(("value", "tensor_of"), CONTAINERS, ids=[type(v).__name__ for v, _ in CONTAINERS])
def test_a_container_keeps_its_type_and_the_original_stays(value, tensor_of):
    moved = placed(value)
    assert (type(moved), tensor_of(moved).is_meta, tensor_of(value).is_cpu) == (type(value), True, True)


@pytest.mark.parametrize("base", [list, tuple, dict])
def test_a_subclass_keeps_its_attributes(base):
    value = with_label(base)("train", {0: ONES} if base is dict else [ONES])
    moved = placed(value)
    assert (type(moved), moved.label, moved[0].is_meta) == (type(value), "train", True)
    assert moved.extra is moved[0]


def test_what_holds_no_tensor_is_left_and_settings_are_kept():
    size, table, queue, proxy = placed(
        [ONES.shape, defaultdict(list, x=ONES), deque([ONES], 3), MappingProxyType({"x": ONES})]
    )
    assert (type(size), table["new"], queue.maxlen) == (torch.Size, [], 3)
    assert table["x"].is_meta
    assert proxy["x"].is_meta


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    moved = placed({"x": pack_sequence([ONES, torch.ones(3)], enforce_sorted=False)})["x"]
    assert (type(moved), moved.data.is_meta, moved.sorted_indices.is_meta) == (PackedSequence, True, True)
    assert moved.batch_sizes.tolist() == [2, 2, 1]


class MovesItself:
    """In place, as a tokenizer's result does. Its lengths belong on the CPU."""

    def __init__(self):
        self.values, self.lengths, self.calls = ONES, ONES, ()

    def to(self, device):
        self.values, self.calls = self.values.to(device), (*self.calls, "to")


class PinsItself(MovesItself):
    def pin_memory(self):
        self.calls += ("pin_memory",)
        return self

    def to(self, device, non_blocking=False):
        self.calls += (f"to, non_blocking={non_blocking}",)
        return self


def test_an_object_that_moves_itself_is_asked_to():
    [moved] = placed([value := MovesItself()])
    assert (moved.values.is_meta, moved.lengths.is_cpu, value.values.is_cpu) == (True, True, True)


def test_a_method_named_to_that_means_something_else_is_refused():
    @dataclass
    class Distance:
        metres: torch.Tensor

        def to(self, unit):
            return self.metres * {"km": 0.001}[unit]

    with pytest.raises(sp.GraphError, match=r"Distance.to\(\).*failed with KeyError.*into tensors"):
        placed(Distance(ONES))


def test_pinning_comes_first_and_asks_objects_that_pin_themselves(monkeypatch):
    """Pinning needs an accelerator, so adding one stands in for it here."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 1)
    tensor, packed = placed([ONES, pack_sequence([ONES])], pin_memory=True, device=None)
    assert (tensor.tolist(), packed.data.tolist(), packed.batch_sizes.tolist()) == ([2, 2], [2, 2], [1, 1])
    pins, moves = placed([PinsItself(), MovesItself()], pin_memory=True)
    assert (pins.calls, moves.calls) == (("pin_memory", "to, non_blocking=True"), ("to",))
