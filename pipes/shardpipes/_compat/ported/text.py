"""Stages that read the contents of streams: lines, CSV rows, JSON and blocks of bytes."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any

from shardpipes._compat.ported.expand import Outputs, expand
from shardpipes._compat.ported.streams import path_and_data
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._streams.compose import compose


@dataclass
class _Rows:
    """A function from an opened file to what `parse` makes of its lines."""

    parse: Callable[[Iterator[Any]], Iterable[Any]]
    skip_lines: int
    decode: bool
    encoding: str
    errors: str
    return_path: bool

    def __call__(self, item: Any) -> Outputs:
        path, stream = path_and_data(item)
        with closing(stream):
            lines = islice(stream, self.skip_lines, None)
            for number, row in enumerate(self.parse(map(self._text, lines) if self.decode else lines)):
                yield (str(path), number), (path, row) if self.return_path else row

    def _text(self, line: str | bytes) -> str:
        return line.decode(self.encoding, self.errors) if isinstance(line, bytes) else line

    def after(self, pipe: Pipe, name: str) -> Pipe:
        checks.whole_number(name, "skip_lines", self.skip_lines)
        return expand(pipe, name, self)


def readlines(
    source_datapipe: Pipe,
    *,
    skip_lines: int = 0,
    strip_newline: bool = True,
    decode: bool = False,
    encoding: str = "utf-8",
    errors: str = "ignore",
    return_path: bool = True,
) -> Pipe:
    """Give `(path, line)` for each line of each stream, or the line alone without `return_path`."""
    rows = _Rows(_stripped if strip_newline else iter, skip_lines, decode, encoding, errors, return_path)
    return rows.after(source_datapipe, "readlines")


def _stripped(lines: Iterator[Any]) -> Iterator[Any]:
    return (line.strip("\r\n" if isinstance(line, str) else b"\r\n") for line in lines)


def parse_csv(
    source_datapipe: Pipe,
    *,
    skip_lines: int = 0,
    decode: bool = True,
    encoding: str = "utf-8",
    errors: str = "ignore",
    return_path: bool = False,
    as_tuple: bool = False,
    **fmtparams: Any,
) -> Pipe:
    """Give each row of each CSV stream as a list. `csv.reader` gets `fmtparams`."""
    parse = partial(_csv_tuples if as_tuple else csv.reader, **fmtparams)
    return _Rows(parse, skip_lines, decode, encoding, errors, return_path).after(source_datapipe, "parse_csv")


def _csv_tuples(lines: Iterator[str], **fmtparams: Any) -> Iterator[tuple[str, ...]]:
    return map(tuple, csv.reader(lines, **fmtparams))


def parse_csv_as_dict(
    source_datapipe: Pipe,
    *,
    skip_lines: int = 0,
    decode: bool = True,
    encoding: str = "utf-8",
    errors: str = "ignore",
    return_path: bool = False,
    **fmtparams: Any,
) -> Pipe:
    """Give each row of each CSV stream as a dict. `csv.DictReader` gets `fmtparams`."""
    rows = _Rows(partial(csv.DictReader, **fmtparams), skip_lines, decode, encoding, errors, return_path)
    return rows.after(source_datapipe, "parse_csv_as_dict")


def parse_json_files(source_datapipe: Pipe, **kwargs: Any) -> Pipe:
    """Give `(path, value)` for each JSON stream. `json.loads` gets `kwargs`."""
    return add_stage(source_datapipe, ItemStage("parse_json_files", partial(_parsed_json, kwargs)))


def _parsed_json(options: dict[str, Any], item: Any) -> tuple[str, Any]:
    path, stream = path_and_data(item)
    with closing(stream):
        return path, json.loads(stream.read(), **options)


def read_from_stream(datapipe: Pipe, chunk: int | None = None) -> Pipe:
    """Give `(path, data)` for each `chunk` bytes of each stream, or for all of it."""
    return expand(datapipe, "read_from_stream", partial(_chunks, chunk))


def _chunks(size: int | None, item: Any) -> Outputs:
    path, stream = path_and_data(item)
    with closing(stream):
        while data := stream.read(size):
            yield None, (path, data)


def lines_to_paragraphs(source_datapipe: Pipe, joiner: Callable[[list[Any]], Any] = "\n".join) -> Pipe:
    """Give `(path, joiner(lines))` for each run of a file's lines that has no empty line in it."""
    return compose(source_datapipe, partial(_paragraphs, joiner=joiner))


def _paragraphs(lines: Iterator[tuple[str, Any]], joiner: Callable[[list[Any]], Any]) -> Iterator[Any]:
    for (path, has_text), run in groupby(lines, lambda pair: (pair[0], bool(pair[1]))):
        if has_text:
            yield path, joiner([line for _, line in run])
