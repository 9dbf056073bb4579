"""Stages that pick and rename a sample's fields."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import getitem
from typing import Any

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.skip_policy import OnError, skip_policy
from shardpipes._model.columns import Columns, Values, as_columns
from shardpipes._model.field_paths import outer_fields
from shardpipes._model.stream_info import Kind
from shardpipes._transforms.field_types import CONVERTERS, Expected, converted, converted_column


def alternatives(stage: str, names: str) -> tuple[str, ...]:
    """Split a field name such as "jpg;png" into the names that it allows."""
    if not isinstance(names, str) or not all(name.strip() for name in names.split(";")):
        raise GraphError(f'expected a field name, or several as in "jpg;png", not {names!r}.', stage=stage)
    return tuple(name.strip() for name in names.split(";"))


def find_field(sample: Any, names: tuple[str, ...]) -> str:
    """Return the first of `names` that the sample has, or raise an error that lists the sample's fields."""
    if type(sample) is not dict and not isinstance(sample, Mapping):
        raise SampleError(f"expected a sample (a dict), not {type(sample).__name__}.")
    for name in names:
        if name in sample:
            return name
    present = [field for field in sample if not str(field).startswith("__")]
    problem = f"the sample has no such field. Its fields are {present}."
    if any(str(field).endswith(f".{name}") for field in present for name in names):
        problem += ' A key ends at the first dot of a file\'s name; for keys with dots, pass key="last_dot".'
    raise SampleError(problem, field=";".join(names))


def find_path(sample: Any, names: tuple[str, ...]) -> list[Any]:
    """Return the keys that lead to the first of `names` which is a field, or else a path inside a field."""
    if not isinstance(sample, Mapping) or any(name in sample for name in names):
        return [find_field(sample, names)]
    problem = None
    for name in names:
        for field in filter(sample.__contains__, outer_fields(name)):
            try:
                return [field, *_keys_inside(sample[field], field, name[len(field) + 1 :].split("."))]
            except LookupError as missing:
                problem = problem or SampleError(missing.args[0], field=";".join(names))
    if problem is not None:
        raise problem
    return [find_field(sample, names)]


def _keys_inside(value: Any, reached: str, parts: list[str]) -> Iterator[Any]:
    for at, part in enumerate(parts):
        key: Any = part
        if isinstance(value, Mapping) and part not in value and (rest := ".".join(parts[at:])) in value:
            yield rest  # the last key may have dots of its own
            return
        if isinstance(value, bytes):
            raise LookupError(f"the sample has no such field, and {reached!r} has not been decoded.")
        if isinstance(value, list | tuple) and part.isdecimal() and int(part) < len(value):
            key = int(part)
        elif not isinstance(value, Mapping) or part not in value:
            found = (
                f"Its keys are {list(value)[:20]}" if isinstance(value, Mapping) else f"It is {value!r:.40}"
            )
            raise LookupError(f"the sample has no such field, and {reached!r} has no {part!r}. {found}.")
        yield key
        value, reached = value[key], f"{reached}.{part}"


def value_of(sample: Any, names: tuple[str, ...]) -> Any:
    for name in names if type(sample) is dict else ():
        if name in sample:
            return sample[name]
    return reduce(getitem, find_path(sample, names), sample)


@builtin
def to_tuple(
    pipe: Pipe, *fields: str, expect: Sequence[Expected | None] | None = None, on_error: OnError = "raise"
) -> Pipe:
    """Turn each sample into a tuple of these fields. `"jpg;png"` picks the first of those that it has.

    Where a sample has no field `"json.meta.label"`, that is the value at this path in its decoded `json`.

    Args:
        expect: What each field must be, or `None` for anything. Another value is an error. `"text"` is a
            string, in which half of a surrogate pair becomes U+FFFD. `"integer"` makes an int of `"3"` or
            `3.0` too. `"image"` is a PIL image. `"stackable"` makes an array of a list of numbers, and
            refuses other lists and `None`.

    >>> samples = sp.from_iterable([{"png": b"", "cls": "3"}])
    >>> list(samples.to_tuple("jpg;png", "cls", expect=[None, "integer"]))
    [(b'', 3)]
    """
    if info_of(pipe).kind is not Kind.MEMBERS:
        checks.needs_samples("to_tuple", pipe)
    if len(fields) == 1 and isinstance(fields[0], str) and len(expect or ()) != 1:
        fields = tuple(fields[0].replace("; ", ";").split())  # webdataset allows "jpg;png cls"
    if not fields:
        raise GraphError("name at least one field.", stage="to_tuple")
    names = [alternatives("to_tuple", field) for field in fields]
    if expect is not None and (
        len(expect) != len(names) or any(one not in (None, *CONVERTERS) for one in expect)
    ):
        problem = f"expect must have None or one of {', '.join(CONVERTERS)} for each field, not {expect!r}."
        raise GraphError(problem, stage="to_tuple")
    fn = partial(_to_tuple, names) if expect is None else partial(_to_expected, names, tuple(expect))
    on_all = partial(_to_tuples, names, tuple(expect or [None] * len(names)))
    stage = ItemStage("to_tuple", fn, skip=skip_policy("to_tuple", on_error), on_all=on_all)
    return add_stage(pipe, stage, kind=Kind.UNKNOWN)


@builtin
def rename(pipe: Pipe, /, *, keep: bool = True, on_error: OnError = "raise", **fields: str) -> Pipe:
    """Give fields new names. `keep=False` drops the other fields, except for those such as `__key__`.

    >>> list(sp.from_iterable([{"png": b"", "cls": 3}]).rename(image="jpg;png"))
    [{'cls': 3, 'image': b''}]
    """
    checks.needs_samples("rename", pipe)
    fn = partial(_rename, {new: alternatives("rename", old) for new, old in fields.items()}, keep)
    return add_stage(pipe, ItemStage("rename", fn, skip=skip_policy("rename", on_error)))


def _to_tuple(fields: list[tuple[str, ...]], sample: Any) -> tuple[Any, ...]:
    return tuple([value_of(sample, names) for names in fields])


def _to_expected(
    fields: list[tuple[str, ...]], expect: Sequence[Expected | None], sample: Any
) -> tuple[Any, ...]:
    values = []
    for at, names in enumerate(fields):
        try:
            values.append(converted(expect[at], value_of(sample, names)))
        except ValueError as error:
            raise SampleError(error.args[0], field=".".join(map(str, find_path(sample, names)))) from None
    return tuple(values)


def _to_tuples(
    fields: list[tuple[str, ...]], expect: Sequence[Expected | None], samples: Values
) -> Columns | None:
    """Make the tuples of many samples at once. Return `None` unless all are dicts that have these fields."""
    if (columns := as_columns(samples)) is None or columns.are_tuples:
        return None
    try:
        chosen = [columns.fields[find_field(columns.fields, names)] for names in fields]
        return Columns(dict(enumerate(map(converted_column, expect, chosen))), are_tuples=True)
    except (SampleError, ValueError):
        return None  # the plain code names the sample


def _rename(fields: dict[str, tuple[str, ...]], keep: bool, sample: Any) -> dict[str, Any]:
    sources = {new: find_path(sample, names) for new, names in fields.items()}
    rest = {
        name: value
        for name, value in sample.items()
        if str(name).startswith("__") or (keep and [name] not in sources.values())
    }
    return rest | {new: reduce(getitem, path, sample) for new, path in sources.items()}
