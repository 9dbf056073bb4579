"""Everything that the library raises for bad graphs, data, state and workers."""

from __future__ import annotations

import difflib
import importlib
import re
from collections.abc import Iterable
from typing import Any


class PipeError(Exception):
    """The base of the library's errors. `stage`, `url`, `key` and `field` are `None` where unknown."""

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

    def __str__(self) -> str:
        # Names come from data, so they are quoted: a control character in one stays visible text.
        places = {"shard": self.url and shown(self.url), "key": self.key, "field": self.field}
        where = [f"{label} {name!r}" for label, name in places.items() if name is not None]
        if self.stage is not None:
            where.insert(0, f"stage {self.stage}")
        return f"{', '.join(where)}: {self.args[0]}" if where else str(self.args[0])


class GraphError(PipeError):
    """A graph, or an argument of one, that cannot be right."""


class ShardError(PipeError):
    """A shard that is missing, unreadable or damaged."""


class Damage(ShardError):
    """The bytes of a shard have arrived, and they are wrong. Only this error may be skipped.

    A failure to get the bytes is never skipped, because another attempt might give other samples.
    """


class SampleError(PipeError):
    """An item on which a stage failed. The original exception is the `__cause__`."""


class StateError(PipeError):
    """A saved state that does not fit this loader."""


class WorkerError(PipeError):
    """A process of a reading service died, or a value could not travel to or from one."""


class Unfetched(BaseException):
    """A filter asked for bytes that are not downloaded yet. No `Exception`, which it might catch."""


_SECRETS = re.compile(
    r"""(?ix)
      (https?://)[^/\s]+(?=@) | (://[^/\s:]*:)[^/\s]+(?=@)
    | (https?://[^\s'"?]+\?)[^\s'"]+
    | ((?:authorization|cookie|[\w-]*(?:token|api-?key)):\s*)[^'"\n]+
    | (\bbearer\s+ | (?:secret|token|password|credential|signature|access_?key|api_?key)\w*=['"]?)[^\s'"&]+
    | (\s(?:-u|--user|--[\w-]*(?:password|token|secret|key))[=\s]\s*['"]?)[^\s'"]+
    """
)


def redact(text: str) -> str:
    """Text without the passwords, tokens and signatures that URLs and commands commonly hold."""
    return _SECRETS.sub(lambda match: match[match.lastindex or 0] + "***", text)


def shown(url: str) -> str:
    return redact(url) if "://" in url or url.startswith("pipe:") else url


def printable(text: str) -> str:
    """Text from data, with nothing in it that a terminal would act on."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append to the message for a misspelt name, or nothing."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def optional(module: str, extra: str) -> Any:
    """A module that comes with one of the extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{module} is missing. Install shardpipes with its `{extra}` extra.") from error
