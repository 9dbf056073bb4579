"""The errors that the library raises for bad graphs, data, state and workers, and helpers for messages."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from typing import Any

from shardpipes._errors.masking import redact as redact
from shardpipes._errors.masking import shown as shown


class PipeError(Exception):
    """The base class of the library's errors.

    `stage`, `url`, `key` and `field` say where the problem is. Each is `None` if it is unknown. The `url`
    is the shard's name without its secrets, as in a sample's `__url__`.
    """

    def __init__(
        self,
        problem: str,
        *,
        stage: str | None = None,
        url: str | None = None,
        key: str | None = None,
        field: str | None = None,
    ) -> None:
        super().__init__(problem)
        self.stage = stage
        self.url = url
        self.key = key
        self.field = field

    def __setattr__(self, name: str, value: Any) -> None:
        """Hide the secrets in `url`, which many places fill in as an error passes through them."""
        super().__setattr__(name, shown(str(value)) if name == "url" and value is not None else value)

    def __str__(self) -> str:
        # Names come from data, so they are quoted: a control character in one stays visible text.
        places = {"shard": self.url, "key": self.key, "field": self.field}
        where = [f"{label} {name!r}" for label, name in places.items() if name is not None]
        if self.stage is not None:
            where.insert(0, f"stage {self.stage}")
        return f"{', '.join(where)}: {self.args[0]}" if where else str(self.args[0])


class GraphError(PipeError):
    """A graph, or an argument of one of its stages, is invalid."""


class ShardError(PipeError):
    """A shard is missing, unreadable or damaged."""


class Damage(ShardError):
    """The bytes of a shard have arrived, and they are wrong. Only this error may be skipped.

    A failure to get the bytes is never skipped, because another attempt might give other samples.
    """


class SampleError(PipeError):
    """A stage failed on an item. The original exception is the `__cause__`."""


class StateError(PipeError):
    """A saved state does not fit this loader."""


class WorkerError(PipeError):
    """A process of a reading service died, or a value could not travel to or from one."""


class Unfetched(BaseException):
    """A filter asked for bytes that have not been downloaded yet.

    The runner catches this and runs the filter again with the bytes. It is not an `Exception`, so that an
    `except Exception` in the user's function does not swallow it.
    """


def printable(text: str) -> str:
    """Escape the unprintable characters in text from data, so that a terminal cannot act on them."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def summary(error: BaseException) -> str:
    """Format an exception as `Type: message`, or as its type alone if it has no message."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def plural(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 shard" or "2,000 shards"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a "Did you mean" sentence to append to a message, or `""` if no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise an `ImportError` that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{module} is missing. Install shardpipes with its `{extra}` extra.") from error
