"""The state in which a loader's position is saved.

A state is a flat dict. `torch.distributed.checkpoint` stores each key once, and takes its value from any one
of the ranks. So everything that may differ between ranks is in a single value, the *position record*, which
carries its own checksum. Under a process group, any rank's record resumes all ranks, and its key is
`"places"`. A record that resumes only one rank has that rank's number in its key.

An *appendix* of up to two lines may follow the record. The first has the tables of the shards, which a change
of the shards needs, and the second the ledger of an epoch that has been changed. Both are long and seldom
change, so they are encoded only once, and the record has their digests. Where each rank saves a state of its
own, each holds one part of the tables, and one part of a large ledger.

In format version 1, the record's checksum had a key of its own, and the states of streams had no notes.
Version 3 has other notes about the user's objects, and other rules for a few orders. No version adds a key
that every state must have, because a distributed checkpoint can only be loaded into a state whose keys are
all in the checkpoint.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from shardpipes._errors import StateError
from shardpipes._exec.services.distributed import Ranks
from shardpipes._graph.pipe import Pipe, carries, pipes_in, stage_of
from shardpipes._loader.on_demand import PositionsOnDemand
from shardpipes._loader.position import LoaderPosition
from shardpipes._migrations.states import upgraded
from shardpipes._model.exclusions import Exclusions
from shardpipes._model.garbage_collector import collector_paused
from shardpipes._model.keyed_random import digest
from shardpipes._model.ledger import Ledger, from_text, to_text
from shardpipes._model.shard_table import ShardTable, tables_of
from shardpipes._model.state import Count, RankPosition, ResizeRecord, base_number
from shardpipes._plan.fingerprint import difference, fingerprint, has_sections

FORMAT = "shardpipes"
VERSION = 3

# The keys under which a position record is saved. They are part of the format.
_SHARED_KEY, _OWN_KEY_PREFIX = "places", "places of rank "
_MOST_BYTES_OF_WHOLE_LEDGERS = 1_000_000
_SPLIT_NAMES = {None: "not yet", False: "by size", True: "by count"}


class _Appendix(NamedTuple):
    text: str
    digests: dict[str, int]
    """These go into the record. They are of this text, and of the whole tables and ledger."""


class StateWriter:
    """Saves the positions of one pipe. It keeps the parts of a state that are the same every time."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._carries = carries(pipe)
        self._latest_appendix: tuple[object, _Appendix] | None = None
        self._latest_starts: tuple[object, list[int], str] | None = None

    def save(self, position: LoaderPosition, ranks: Ranks, *, is_own: bool) -> dict[str, Any]:
        """Return the state for a position, where `is_own` says that it is of no use to another rank."""
        if is_own and isinstance(position.rank_positions, PositionsOnDemand):
            position = position._replace(rank_positions={ranks.rank: position.rank_positions[ranks.rank]})
        progress = {
            "seed": position.seed,
            "epoch": position.epoch,
            "step": position.step,
            "finished": position.finished,
            "world_size": position.world_size,
            "split": _SPLIT_NAMES[position.counted],
        }
        fields: dict[str, Any] = {
            **progress,
            "marks": sorted(position.rank_positions.items()),  # this name and the next are part of the format
            "eras": [resize.stops for resize in position.resizes],
            "served": position.service_digest,
        }
        if any(resize.batch_sizes or resize.excluded != () for resize in position.resizes):
            fields["graphs of eras"] = [
                (resize.batch_sizes, resize.excluded is None or resize.excluded)
                for resize in position.resizes
            ]
        if (base := base_number(position.resizes)) is not None:
            fields["base era"] = base
        if position.lanes or position.dealt:
            fields["lanes"], fields["dealt"] = position.lanes, position.dealt
        if position.handed_over and position.under_way:
            fields["handed over"] = self._starts_as_text(position)
        if position.keeps_files_whole:
            fields["whole files"] = True
        if position.is_from_an_earlier_format:
            fields["earlier format"] = True
        if position.exclusions.digest:
            fields["excluded"], fields["excluded keys"] = position.exclusions
        appendix = _Appendix("", {})
        # A rank that has finished may have to hand its parts to others that have not.
        if position.under_way or (position.finished and (self._carries or is_own)):
            appendix = self._appendix(
                position.ledger, *((ranks.rank, ranks.world_size) if is_own else (0, 1))
            )
        # Nested values are saved as text, so that checkpoint libraries cannot flatten or convert them.
        record = _to_json(fields | appendix.digests)
        graph = _to_json(fingerprint(self._pipe, alone=ranks.world_size == 1))
        return {
            "format": FORMAT,
            "version": VERSION,
            **progress,
            "graph": graph,
            f"{_OWN_KEY_PREFIX}{ranks.rank}"
            if is_own
            else _SHARED_KEY: f"{_checksum(record)} {record}{appendix.text}",
            "checksum": _checksum(graph),
        }

    def _starts_as_text(self, position: LoaderPosition) -> str:
        """Encode where the ranks of a position began after a handover, which is the same at every step."""
        starts = position.handed_over
        ranks = sorted(filter(starts.__contains__, position.rank_positions))
        if (latest := self._latest_starts) is None or latest[0] is not starts or latest[1] != ranks:
            latest = starts, ranks, to_text(_to_json([(rank, starts[rank]) for rank in ranks]))
        self._latest_starts = latest
        return latest[2]

    def _appendix(self, ledger: Ledger | None, part: int, parts: int) -> _Appendix:
        """Return the appendix of one of so many states that together hold all of it."""
        wanted = ledger and ledger.digest, part, parts
        if self._latest_appendix is None or self._latest_appendix[0] != wanted:
            lines, digests = [_part_of(self._tables, part, parts)], {"shards": digest(self._tables)}
            if ledger is not None:
                # After a mere resize, each rank's own state has always been enough for it to go on.
                is_divided = (
                    ledger.follows_a_change and len(ledger.text) * parts > _MOST_BYTES_OF_WHOLE_LEDGERS
                )
                lines.append(_part_of(ledger.text, part, parts) if is_divided else ledger.text)
                digests["ledger"] = ledger.digest
            text = "".join(f"\n{line}" for line in lines)
            self._latest_appendix = wanted, _Appendix(text, digests | {"appendix": digest(text)})
        return self._latest_appendix[1]

    @cached_property
    @collector_paused()
    def _tables(self) -> str:
        """The tables of the shards of each source, as text."""
        return to_text(
            [tables_of(stage.datasets) for stage in map(stage_of, pipes_in(self._pipe)) if stage.datasets]
        )


def _part_of(text: str, part: int, parts: int) -> str:
    return text[len(text) * part // parts : len(text) * (part + 1) // parts]


class SavedState(NamedTuple):
    """What one state holds, or what the states of several ranks hold together."""

    position: LoaderPosition
    graph: list[list[Any]]
    """The fingerprint of the graph that it was saved with."""
    names_shards: bool
    tables_text: str | None
    """This is `None` if the state names no shards, or if the parts of other ranks are missing."""
    version: int = VERSION

    def upgraded_for(self, pipe: Pipe) -> SavedState:
        """Return the state as today's format has it."""
        if self.version == VERSION:
            return self

        def stop(at: RankPosition) -> RankPosition:
            return at._replace(stream=upgraded(at.stream, pipe))

        position = self.position._replace(
            rank_positions={rank: stop(at) for rank, at in self.position.rank_positions.items()},
            resizes=tuple(one._replace(stops=tuple(map(stop, one.stops))) for one in self.position.resizes),
            is_from_an_earlier_format=self.position.counted is not None,
        )
        return self._replace(position=position, version=VERSION)

    def with_its_sections(self, pipe: Pipe) -> SavedState:
        """An epoch that has begun with whole files ends so, even if the pipe would cut them now."""
        if self.position.counted is None or has_sections(self.graph) or not has_sections(fingerprint(pipe)):
            return self
        return self._replace(position=self.position._replace(keeps_files_whole=True))

    def shard_tables(self) -> list[list[ShardTable]] | None:
        """Return the tables of each source of shards, if the state has them."""
        return None if self.tables_text is None else from_text(self.tables_text, list[list[ShardTable]])

    def why_no_tables(self) -> str:
        if self.names_shards:
            return "each rank's state names only some of the shards. Load a list of all ranks' states."
        return (
            "the state was saved by an earlier shardpipes, and does not name its shards. Resume with the "
            "original shards, take a step, and save a new state to make the change from."
        )


class _Record(NamedTuple):
    position: LoaderPosition
    fields: Mapping[str, Any]
    rank: int = 0
    texts: Sequence[str] = ()


def restore(saved: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> SavedState:
    """Read a state or a list of several ranks' states, after checking that they are intact."""
    states: Sequence[Any] = saved if isinstance(saved, list | tuple) and saved else [saved]
    records = [record for state in states for record in _records_in(state)]
    shared = [
        (
            p.seed,
            p.epoch,
            p.counted,
            p.world_size,
            fields["eras"],
        )
        for p, fields, _, _ in records
    ]
    if any(one != shared[0] for one in shared):
        raise StateError("The states differ in seed, epoch, world size or split. Save all at the same step.")
    graph, *others = map(json.loads, {state["graph"]: None for state in states})
    if changed := next(filter(None, (difference(graph, other) for other in others)), None):
        raise StateError(f"The states are from different graphs: {changed}.")
    is_carried = any(name == "with_epoch" and options.get("carry") for name, options in graph)
    position = _merged([record.position for record in records])
    first = min(records, key=lambda record: record.position.finished).fields
    if "ledger" in first and (not position.finished or is_carried):
        if (text := _whole_text(records, 1, first["ledger"])) is None:
            raise StateError(
                "The run was changed earlier, and the record of that is so large that it is divided among "
                "the ranks' states. Load a list of all ranks' states."
            )
        position = position._replace(ledger=from_text(text, Ledger))
    tables = _whole_text(records, 0, first["shards"]) if "shards" in first else None
    return SavedState(position, graph, "shards" in first, tables, states[0]["version"])


def _merged(positions: list[LoaderPosition]) -> LoaderPosition:
    # With uneven="allow", some ranks may have finished.
    unfinished = [position for position in positions if not position.finished] or positions
    for position in unfinished:
        if len(position.rank_positions) == position.world_size:
            return position  # it covers all ranks and is consistent in itself, so it is used alone
    merged = {rank: at for position in positions for rank, at in position.rank_positions.items()}
    starts = {rank: at for position in positions for rank, at in position.handed_over.items()}
    return unfinished[0]._replace(rank_positions=merged, handed_over=starts)


def _whole_text(records: list[_Record], line: int, expected: int) -> str | None:
    """Return a text that follows the records, of which each has all or a part, if it has this digest."""
    parts = {record.rank: "".join(record.texts[line : line + 1]) for record in records}
    candidates = max(parts.values(), key=len), "".join(parts[rank] for rank in sorted(parts))
    return next((text for text in candidates if digest(text) == expected), None)


def _records_in(saved: Any) -> list[_Record]:
    """Check that a state is intact, and return its position records."""
    if not isinstance(saved, Mapping) or saved.get("format") != FORMAT:
        raise StateError("This is not a shardpipes state. Pass what loader.state_dict() returned.")
    if saved.get("version") not in range(1, VERSION + 1):
        raise StateError(
            f"The state has format version {saved.get('version')!r}, and this shardpipes reads versions up "
            f"to {VERSION}. Upgrade shardpipes."
        )
    try:
        _parse_record({**saved, "marks": [], "eras": []})  # this checks the values outside the records
        msgspec.convert(json.loads(saved["graph"]), list[tuple[str, dict[str, Any]]])
        return _records_of_version_1(saved) if saved["version"] == 1 else _records(saved)
    except KeyError as error:
        raise StateError(f"The state is damaged: it has no {error}.") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise StateError(f"The state is damaged: {error}.") from None


def _records(saved: Mapping[str, Any]) -> list[_Record]:
    """Return the position records of a state, after verifying their checksums.

    There are several records if the states of several ranks have been merged into one dict.
    """
    if saved["checksum"] != _checksum(saved["graph"]):
        raise ValueError("its graph does not match its checksum")
    records = []
    for key in [key for key in saved if str(key).startswith(_OWN_KEY_PREFIX)] or [_SHARED_KEY]:
        first_line, *texts = saved[key].split("\n")
        checksum, _, text = first_line.partition(" ")
        if checksum != _checksum(text):
            raise ValueError("its position does not match its checksum")
        # Ranks that share a record agree on the seed and the epoch. If the values outside the record differ
        # from those in it, the user has edited them, so they take precedence.
        fields = json.loads(text) | (
            {"seed": saved["seed"], "epoch": saved["epoch"]} if key == _SHARED_KEY else {}
        )
        if "appendix" in fields and fields["appendix"] != digest(saved[key][len(first_line) :]):
            raise ValueError("its shards or its ledger do not match their checksum")
        rank = 0 if key == _SHARED_KEY else int(key.removeprefix(_OWN_KEY_PREFIX))
        records.append(_Record(_parse_record(fields), fields, rank, texts))
    return records


def _records_of_version_1(saved: Mapping[str, Any]) -> list[_Record]:
    if saved["checksum"] != _checksum(saved[_SHARED_KEY]):
        raise ValueError("its position does not match its checksum")
    fields = {**saved, **json.loads(saved[_SHARED_KEY])}
    return [_Record(_parse_record(fields), fields)]


def _parse_record(record: Mapping[str, Any]) -> LoaderPosition:
    numbers = {name: record[name] for name in ("seed", "epoch", "step", "world_size")}
    if any(type(number) is not int or number < 0 for number in numbers.values()):
        raise ValueError("seed, epoch, step and world_size must be whole numbers")
    graphs = record.get("graphs of eras", [(None, ())] * len(record["eras"]))
    keys = record.get("excluded keys", None if "excluded" in record else ())
    starts = json.loads(from_text(record["handed over"], str)) if "handed over" in record else ()
    return LoaderPosition(
        **numbers,
        counted=list(_SPLIT_NAMES)[list(_SPLIT_NAMES.values()).index(record["split"])],
        rank_positions={rank: RankPosition(*fields) for rank, fields in record["marks"]},
        resizes=tuple(
            ResizeRecord(
                tuple(RankPosition(*fields) for fields in stops),
                sizes and tuple(sizes),
                None if excluded is True else tuple(excluded or ()),  # true stands for too many keys
                is_base=number == record.get("base era"),
            )
            for number, (stops, (sizes, excluded)) in enumerate(zip(record["eras"], graphs, strict=True))
        ),
        finished=bool(record["finished"]),
        service_digest=record.get("served"),
        exclusions=Exclusions(record.get("excluded", 0), None if keys is None else tuple(keys)),
        is_from_an_earlier_format=bool(record.get("earlier format")),
        keeps_files_whole=bool(record.get("whole files")),
        handed_over={rank: RankPosition(*fields) for rank, fields in starts},
        lanes=msgspec.convert(record.get("lanes", 0), Count),
        dealt=tuple(record.get("dealt", ())),
    )


def _checksum(text: str) -> str:
    return f"{digest(text):016x}"


def _to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
