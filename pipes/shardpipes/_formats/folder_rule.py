"""What a folder means: which of the files in and under it are its shards.

They are all its data files, which must be of one split and one format, with none twice and none missing.
Anything else is ambiguous, and the error says how to choose.
"""

from __future__ import annotations

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from shardpipes._errors import Damage, ShardError, plural, shown
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.registry import FORMATS
from shardpipes._formats.shard_format import COMPRESSED
from shardpipes._formats.splits import ONE_OF_MANY, files_of_split, split_in, splits_of
from shardpipes._formats.tokens.token_format import TokenFormat
from shardpipes._io import urls

_DOCUMENT = re.compile(
    r"(?i:readme|licen[cs]e|copying|notice|changelog|citation|authors|requirements|dataset_infos?"
    r"|todo|(?:md5|sha\d+|check)sums?)(?:[-_][A-Z\d-]+)?(?:\.\w+)?"
    r"|(?:stats|state|schema|(?:\w+_)?config|tokenizer|special_tokens_map)\.json"
)
_DESCRIPTION = re.compile(
    r"(?i)(?:.*[-_.])?(?:stats?|info|meta(?:data)?|config|state|schema|manifest|index|notes?|urls?|shards"
    r"|class(?:es|names)|labels|synsets?|vocab|merges|tokenizer|map|files?|filelist)(?:[-_.].*)?\.(?:txt|json|[ct]sv)"
)
"""Beside files of another format, these describe the data."""
_OTHER_FORMATS = re.compile(
    rf"(?i)(\.(?:json|[ct]sv|arrow|feather|mds|tfrecords?|avro|orc))(?:{COMPRESSED})?$"
)
_READ_AS_JSONL = ".json"
_MOST_NAMED = 4

EVERY_FILE = "every file"
"""In place of a split, this takes all the data files with no check, as is right for making an index."""


def is_document(name: str) -> bool:
    """Whether a file's own name, such as `LICENSE.txt`, shows that it is about the data."""
    return _DOCUMENT.fullmatch(name.rpartition("/")[2]) is not None


def stray_damage(catalog: Catalog) -> Damage | None:
    """Return the error for the files of a tar that belong to no sample, unless they are plainly not data."""
    strays = [name for name in catalog.stray_files if not is_document(name) and "/." not in f"/{name}"]
    if not strays:
        return None
    return Damage(
        f"it has {plural(len(strays), 'file')} with no extension, such as {strays[0]!r}, which would be "
        "lost. Give group_by_key a function that names a key and a field for such files, or returns None."
    )


def shards_in_folder(folder: str, names: list[str], split: str | None) -> list[str]:
    """Choose among the sorted paths of a folder's files, which are relative to it."""
    formats = {name: kind for name in names if not is_document(name) and (kind := format_in_name(name))}
    data = _without_descriptions(_tokens_or_others(formats))
    readable = _READ_AS_JSONL, *(known.extension for known in FORMATS)
    if log := next((name for name in names if "_delta_log/" in name), None):
        raise ShardError(
            f"{shown(folder)!r} has a Delta table ({log!r}), whose folder keeps the files of deleted rows "
            f"too. Pass the table's list of files, or use the glob {_glob(folder, '**/*.parquet')} to read "
            "them all."
        )
    if not any(formats[name] in readable for name in data):
        found = f" It has {_some(names)}." if names else ""
        advice = f"Shards that have other names need a glob, such as {_glob(folder, '*')}."
        if ".arrow" in formats.values():
            advice = "Read what `datasets` has saved with sp.from_iterable(datasets.load_from_disk(folder))."
        raise ShardError(
            f"the folder {shown(folder)!r} holds no file that ends in .tar, .parquet, .jsonl, .json or .txt, "
            f"compressed or not, or in .bin or .npy.{found} {advice}"
        )
    if split is EVERY_FILE:
        return [name for name in data if formats[name] in readable]
    data = one_split(folder, data, split)
    _check_one_format(folder, {name: formats[name] for name in data})
    if formats[data[0]] == TokenFormat.extension:
        _check_no_lone_index(folder, names)
    _check_no_copies(folder, data)
    _check_no_gaps(folder, data)
    return data


def one_split(folder: str, names: list[str], split: str | None) -> list[str]:
    """Return the files of a split. With none chosen, the files must not be of several."""
    chosen = names if split is None else files_of_split(names, split, urls.split(folder.rstrip("/"))[1])
    if chosen and (split is not None or len(splits_of(names)) == 1):
        return chosen
    groups = splits_of(names)
    found = "; ".join(
        f"{name or 'no named split'}: {_some(files)}" for name, files in list(groups.items())[:8]
    )
    choice = f"Choose one, as in split={min(groups, key=lambda name: split_in(name) != 'train')!r}."
    if "" in groups:
        choice = "Pass a list of the files that you want, since some name no split."
    problem = "has several splits" if split is None else f"has no split {split!r}"
    raise ShardError(
        f"{shown(folder or '.')!r} {problem} ({found}). {choice} To read them all, use the glob "
        f"{_glob_of(folder, names)} with no split."
    )


def format_in_name(name: str) -> str | None:
    """Return the usual extension of the format of data that a name shows, even if no stage reads it."""
    if (other := _OTHER_FORMATS.search(name)) and not other[0].lower().startswith(".json."):  # as C4 is named
        return other[1].lower()
    return next((known.extension for known in FORMATS if known.has_own_extension(name)), None)


def _tokens_or_others(formats: dict[str, str]) -> dict[str, str]:
    """Many other things are named `.bin` or `.npy`, so such files count only where there is no other data."""
    others = {name: kind for name, kind in formats.items() if kind != TokenFormat.extension}
    has_data = not all(_DESCRIPTION.fullmatch(name.rpartition("/")[2]) for name in others)
    tokens = {name: kind for name, kind in formats.items() if name not in others}
    return others if has_data or not tokens else tokens


def _without_descriptions(formats: dict[str, str]) -> list[str]:
    """Leave out what tools write beside the data, such as img2dataset's table of each tar."""
    kinds = set(formats.values())
    if len(kinds) == 1:
        return list(formats)
    if ".tar" in kinds:
        stems = {_stem(name) for name, kind in formats.items() if kind == ".tar"}
        rows = [
            name
            for name, kind in formats.items()
            if kind in (".parquet", ".jsonl") and _stem(name) not in stems
        ]
        others = {
            name for name in rows if not _DESCRIPTION.fullmatch(f"{_stem(name).rpartition('/')[2]}.json")
        }
        return [name for name, kind in formats.items() if kind == ".tar" or name in others]
    data = [name for name in formats if not _DESCRIPTION.fullmatch(name.rpartition("/")[2])]
    main = {formats[name] for name in data}
    return (
        [name for name, kind in formats.items() if kind in main] if len(main) == 1 else data or list(formats)
    )


def _check_one_format(folder: str, formats: dict[str, str]) -> None:
    groups = _grouped((kind, name) for name, kind in formats.items())
    if len(groups) > 1:
        found = "; ".join(_some(names) for names in groups.values())
        globs = " or ".join(_glob_of(folder, names) for names in groups.values())
        raise ShardError(
            f"{shown(folder)!r} has files of several formats ({found}). Choose with a glob, such as {globs}, "
            "or pass a list of globs."
        )


def _check_no_lone_index(folder: str, names: list[str]) -> None:
    if lone := sorted({f"{name[:-4]}.bin" for name in names if name.endswith(".idx")}.difference(names)):
        raise ShardError(f"{shown(folder)!r} lacks {_some(lone)}, whose .idx it has. Complete the copy.")


def _check_no_copies(folder: str, names: list[str]) -> None:
    """A copy is compressed, or has a name such as `a (1).jsonl` beside `a.jsonl`."""
    stems = {_stem(name) for name in names}

    def original(stem: str) -> str:
        return (
            plain if (plain := re.sub(r"(?i) (?:\(\d+\)|(?:- )?copy(?: \d+)?)$", "", stem)) in stems else stem
        )

    for copies in _grouped((original(_stem(name)), name) for name in names).values():
        if len(copies) > 1:
            globs = [_glob_of(folder, [name]) for name in copies]
            choice = f"a glob, such as {' or '.join(globs)}" if globs[0] != globs[1] else "a list of files"
            raise ShardError(
                f"{shown(folder)!r} has {_some(copies)}, which may hold the same samples. Delete one, or "
                f"choose with {choice}."
            )


def _check_no_gaps(folder: str, names: list[str]) -> None:
    """A set says how many files it has, or else is numbered from 0 or 1 and has most of its numbers."""
    sets: defaultdict[object, list[tuple[int, int, str]]] = defaultdict(list)
    for name in names:
        parent, _, base = _stem(name).rpartition("/")
        if match := ONE_OF_MANY.match(base):
            sets[parent, match["name"], None].append((int(match["number"]), int(match["total"]), name))
        elif match := re.fullmatch(r"(.*?)(\d+)(\D*)", base):
            sets[parent, match[1], match[3]].append((int(match[2]), 0, name))
    for files in sets.values():
        numbers, totals, members = zip(*files, strict=True)
        first, total, present = min(min(numbers), 1), max(totals), set(numbers)
        first = 0 if total and total not in present else first
        is_dense = min(numbers) <= 1 and max(numbers) <= 2 * len(present)
        due = range(first, first + total) if total else range(first, max(numbers) if is_dense else 0)
        if len(set(totals)) > 1:
            problem = f"files of sets of {' and '.join(map(str, sorted(set(totals))))}, so some may be stale"
        elif (missing := next((number for number in due if number not in present), None)) is not None:
            problem = f"a numbered set that lacks the file number {missing}"
        else:
            continue
        raise ShardError(
            f"{shown(folder)!r} has {problem} ({_some(members)}). Complete the copy. To read the files that "
            f"are there, use the glob {_glob_of(folder, names)}."
        )


def _stem(name: str) -> str:
    return re.sub(rf"(?i)\.\w+(?:{COMPRESSED})?$", "", name)


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return groups


def _some(names: Sequence[str]) -> str:
    more = f" and {plural(len(names) - _MOST_NAMED, 'other')}" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more


def _glob_of(folder: str, names: list[str]) -> str:
    """Return a glob for the files that end as these do."""
    endings = sorted({name[len(_stem(name)) :] for name in names})
    ending = endings[0] if len(endings) == 1 else f"{{{','.join(endings)}}}"
    return _glob(folder, f"{'**/' * any('/' in name for name in names)}*{ending}")


def _glob(folder: str, pattern: str) -> str:
    return repr(shown(urls.join(folder if urls.protocol(folder) else glob.escape(folder), pattern)))
