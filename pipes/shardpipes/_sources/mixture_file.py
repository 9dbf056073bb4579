"""Reading and checking the description of a mixture, from a YAML file or from Python values."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from shardpipes._codecs.text import decode_text
from shardpipes._errors import GraphError, redact, shown, suggestion
from shardpipes._io import objects, patterns, urls
from shardpipes._sources.lookalikes import find_lookalike, lookalike_hint

_AMOUNT_KEYS = ("choose", "repeat", "proportion")
_ENTRY_KEYS = ("shard_path", "split", "name", *_AMOUNT_KEYS)
_LARGEST_EXPONENT = 18
_NOT_UTF8 = "it is not UTF-8 text. Save it as UTF-8."


class Entry(NamedTuple):
    """One dataset of a mixture, as the user described it."""

    label: str
    """How error messages refer to this entry."""
    name: str
    paths: list[Any]
    kind: str
    """The key that gave the amount: `choose`, `repeat` or `proportion`."""
    amount: Fraction
    split: str | None


Mixture: TypeAlias = tuple[list[Entry], int | None]
"""The entries, and the epoch size if their amounts are proportions."""


def read_mixture(spec: Any, epoch_size: Any, options: urls.Options) -> Mixture:
    """Parse the `spec` that was passed to `mix`. An `epoch_size` that is not `None` overrides the spec's."""
    if not isinstance(spec, str | os.PathLike):
        return _parse_entries(spec, epoch_size, None, "")
    url = urls.absolute(patterns.with_variables(spec) if isinstance(spec, str) else spec)
    text = _read_text(url, options)
    folder, prefix = urls.split(url)[0], f"{shown(os.fspath(spec))!r}, "
    try:
        return _parse_entries(_parse_yaml(url, text), epoch_size, folder, prefix)
    except GraphError as error:
        error.args = (error.args[0] + lookalike_hint(text),)
        raise


def _parse_entries(spec: Any, epoch_size: Any, folder: str | None, prefix: str) -> Mixture:
    """Parse a whole spec. For a file, `folder` is where it lies and `prefix` names it in messages."""
    if isinstance(spec, Mapping):
        _check_keys(spec, ("datasets", "epoch_size"), f"{prefix}the top level")
        epoch_size = spec.get("epoch_size") if epoch_size is None else epoch_size
        spec = spec.get("datasets")
    if not isinstance(spec, Sequence) or isinstance(spec, str | bytes) or not spec:
        raise _spec_error(f"{prefix}datasets", "expected a list of entries, each with a shard_path.")
    entries: list[Entry] = []
    for number, fields in enumerate(spec, 1):
        entry = _parse_entry(fields, f"{prefix}entry {number}", folder)
        if entry.name in {other.name for other in entries}:
            if "name" in fields:
                raise _spec_error(
                    entry.label, f"the name {shown(entry.name)!r} is taken by an earlier entry."
                )
            entry = entry._replace(name=f"{entry.name}#{number}")
        entries.append(entry)
    for entry in entries:
        if (entry.kind == "proportion") != (epoch_size is not None):
            has = "a proportion, which needs an epoch_size" if epoch_size is None else "no proportion"
            advice = "Give an epoch_size and a proportion for every entry, or neither."
            raise _spec_error(entry.label, f"it has {has}. {advice}")
    if epoch_size is None:
        return entries, None
    if not any(entry.amount for entry in entries):
        raise _spec_error(f"{prefix}datasets", "every proportion is 0.")
    return entries, int(_parse_number(epoch_size, f"{prefix}the top level", "epoch_size", whole=True))


def _parse_entry(fields: Any, label: str, folder: str | None) -> Entry:
    if not isinstance(fields, Mapping):
        raise _spec_error(label, f"expected keys such as shard_path, not {shown(str(fields))!r}.")
    shard_path = fields.get("shard_path")
    paths: list[Any] = list(shard_path) if isinstance(shard_path, list | tuple) else [shard_path]
    is_valid = paths and all(isinstance(path, str | os.PathLike) and str(path).strip() for path in paths)
    # States depend on the default name, so its form is fixed. Samples and messages hide more of it.
    name = "::".join(redact(p) if "://" in p or p.startswith("pipe:") else p for p in map(str, paths))
    label = f"{label} ({shown(name)!r})" if is_valid else label
    _check_keys(fields, _ENTRY_KEYS, label)
    if not is_valid:
        raise _spec_error(label, "it needs a shard_path: a path, a URL, or a list of them.")
    kinds = [key for key in _AMOUNT_KEYS if key in fields] or ["repeat"]
    if len(kinds) > 1:
        raise _spec_error(label, f"{' and '.join(kinds)} contradict each other. Keep one.")
    amount = _parse_number(fields.get(kinds[0], 1), label, kinds[0], whole=kinds[0] == "choose")
    if folder is not None:
        # A path with a lookalike character may really exist, so that is no error. The label names the
        # character, and so does any later error about this entry.
        if lookalike := find_lookalike(name):
            label += f", whose shard_path holds {lookalike}"
        _warn_of_pasted_name(str(fields.get("name", "")), label)
        paths = [_resolve_path(folder, part) for path in paths for part in patterns.parts(path)]
    return Entry(label, str(fields.get("name") or name), paths, kinds[0], amount, fields.get("split"))


def _warn_of_pasted_name(name: str, label: str) -> None:
    """Warn of a typographic quote or an invisible character around a name, which YAML keeps as part of it."""
    if lookalike := find_lookalike(name[:1] + name[-1:]):
        warnings.warn(
            f"{label}: the name {name!r} starts or ends with {lookalike}, which its samples' __source__ "
            "will have too. If that is not meant, type the name again.",
            stacklevel=1,
        )


def _resolve_path(folder: str, path: str) -> str:
    """Resolve a relative path against the folder of the YAML file."""
    path = urls.plain(path)
    return path if urls.protocol(path) or os.path.isabs(path) else urls.join(folder, path.removeprefix("./"))


def _parse_number(value: Any, label: str, key: str, *, whole: bool) -> Fraction:
    """Read a number that must not be negative as an exact fraction."""
    try:
        decimal = Decimal(str(float(value) if isinstance(value, Fraction) else value))
        is_valid = decimal.is_finite() and decimal >= 0 and abs(decimal.adjusted()) <= _LARGEST_EXPONENT
        # Some people write a thousand as 1.000, so that is refused where a whole number is needed.
        if is_valid and not (whole and (decimal != int(decimal) or str(value).endswith(".000"))):
            return Fraction(decimal)
    except InvalidOperation:
        pass
    example = "a whole number such as 1365" if whole else "a number such as 2 or 0.25"
    raise _spec_error(label, f"{key} must be {example}, and not negative, but is {value!r}.")


def _check_keys(fields: Mapping[Any, Any], known: tuple[str, ...], label: str) -> None:
    for key in fields:
        if key not in known:
            hint = suggestion(str(key).lower(), known) or f" The keys are {', '.join(known)}."
            raise _spec_error(label, f"there is no key {key!r}.{hint}")


def _read_text(url: str, options: urls.Options) -> str:
    may_be_file = urls.protocol(url) != "pipe" and not os.path.isdir(url)
    data = objects.read_if_exists(url, options) if may_be_file else None
    if data is None:
        raise _spec_error(repr(shown(url)), "there is no such YAML file, or it may not be read.")
    try:
        return decode_text(data)
    except ValueError:
        raise _spec_error(repr(shown(url)), _NOT_UTF8) from None


def _parse_yaml(url: str, text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Keeps scalars as text, since YAML would read the folder `010` as 8, and refuses repeated keys."""

        yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012

        def compose_mapping_node(self, anchor: Any) -> Any:
            node, seen = super().compose_mapping_node(anchor), []
            for key, _ in node.value:
                if key.value in seen:
                    label = f"{shown(url)!r}, line {key.start_mark.line + 1}"
                    raise _spec_error(label, f"{key.value!r} is given twice.")
                seen.append(key.value)
            return node

    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        advice = "Indent with spaces, and put paths that have braces or backslashes in single quotes."
        if "```" in text:
            advice = "Delete the lines with ```, which are Markdown's."
        problem = f"it is not valid YAML: {error.problem}. {advice}"
        raise _spec_error(f"{shown(url)!r}, line {line}", problem) from None
    except yaml.YAMLError:
        raise _spec_error(repr(shown(url)), _NOT_UTF8) from None


def _spec_error(label: str, problem: str) -> GraphError:
    return GraphError(f"{label}: {problem}", stage="mix")
