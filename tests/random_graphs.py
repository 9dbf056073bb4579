"""Random graphs of all the built-in stages, over shards with damage, and what each must give.

A `Case` is plain data, so that Hypothesis can shrink it and a test can change one option of it. Between any
two steps of a graph, an item is a dict whose `cls` is the number of the sample that it stems from.
"""

import functools
import gzip
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from hypothesis import strategies as st

import shardpipes as sp
from row_files import file_bytes, write_megatron
from support import encoded, film, noise_image, number, sound, tar_bytes, tone

UNLIMITED = sp.Skip(share=1)
SECOND_BRANCH = range(1000, 1007)
ROW_FORMATS = "jsonl", "parquet", "json", "txt"
MEDIA = ("decode_random_crop", "decode_center_crop", "decode_audio", "decode_video")


class Shard(NamedTuple):
    size: int
    kind: str


class Step(NamedTuple):
    name: str
    a: int
    b: int


@dataclass(frozen=True)
class Case:
    shards: tuple[Shard, ...]
    source: str
    shard_steps: tuple[Step, ...]
    interleave: int
    grouping: str
    first_step: str | None
    """A stage that needs the samples as they are read."""
    steps: tuple[Step, ...]
    split_at: int
    """The split comes ahead of this step, or for -1 ahead of `load_tar`."""
    batch_size: int | None
    skip: sp.Skip
    seed: int
    left_out: frozenset[int] = frozenset()
    """The numbers of the shards that are not listed."""
    excluded: frozenset[int] | None = None
    """The numbers of the samples that `exclude` drops."""
    extension: str = "tar"
    """It chooses the format of the shards. With "mixed", each has another."""
    lanes: int | None = None
    has_large_files: bool = False
    """Whether the limits are so low that its files of rows are cut into sections, if they are shuffled."""


def steps_of(*names):
    return st.builds(Step, st.sampled_from(names), st.integers(1, 6), st.integers(0, 5))


SHARD_STEPS = ("detshuffle", "detshuffle whole", "map", "filter", "cycle", "resample")
STEPS = (
    *("detshuffle", "detshuffle", "detshuffle whole", "filter", "filter", "flatmap", "map", "skipping map"),
    *("decode", "map_dict", "rename", "tuples", "batch", "bucket", "binned bucket", "pack", "pack concat"),
    *(
        "compose",
        "concat",
        "mux",
        "weighted mux",
        "bucket by total",
        "zip",
        "zip with a constant",
        "cycle",
        "in_memory_cache",
        "with_length",
        "map_batches",
        "scan",
        "split_by_key",
    ),
    *("header", "slice", "resample", "with_epoch"),
)
TAKE_TOKENS = "pack", "pack concat", "detshuffle", "detshuffle whole", "cycle", "header", "slice"
"""These get the documents of token files unread."""
COUNTING = {"header", "slice", "resample", "with_epoch"}
"""Which items these give depends on the order, and on how many a rank has."""

shard_sizes = st.sampled_from([9, 14, 5, 23, 3, 1, 0])
shard_kinds = st.sampled_from(["whole"] * 5 + ["gzip", "cut", "garbage", "repeated key"])
cases = st.builds(
    Case,
    shards=st.lists(st.builds(Shard, shard_sizes, shard_kinds), min_size=1, max_size=5).map(tuple),
    source=st.sampled_from(
        ["listed", "indexed", "mixture", "names", "list", "iterable", "stateful", "dataset"]
    ),
    shard_steps=st.lists(steps_of(*SHARD_STEPS), max_size=2).map(tuple),
    interleave=st.integers(1, 4),
    grouping=st.sampled_from(["plain"] * 3 + ["function", "members"]),
    first_step=st.sampled_from([None] * 8 + ["join", "join skipping", *MEDIA]),
    steps=st.lists(steps_of(*STEPS), min_size=1, max_size=5).map(tuple),
    split_at=st.sampled_from([-1, -1, -1, 0, 1, 2, 3, 5]),
    batch_size=st.none() | st.integers(1, 5),
    skip=st.sampled_from([UNLIMITED, sp.Skip(), sp.Skip(share=0.4, allowance=1)]),
    seed=st.integers(0, 99),
    extension=st.sampled_from(["tar"] * 5 + [*ROW_FORMATS, "mixed", "bin", "bin"]),
    lanes=st.sampled_from([None] * 6 + [1, 2, 4, 6]),
    has_large_files=st.booleans(),
)


# The data


def numbers_by_shard(case):
    first = 0
    for shard in case.shards:
        yield range(first, first + shard.size)
        first += shard.size


def readable(shard, numbers):
    """The samples that `on_error="skip"` gets out of a shard."""
    if shard.kind == "cut":  # inside the middle sample
        return list(numbers[: len(numbers) // 2])
    if shard.kind == "repeated key":
        return list(numbers[:1]) + list(numbers[2:])
    return [] if shard.kind == "garbage" else list(numbers)


@functools.cache
def media_field(stage):
    if stage == "decode_audio":
        return "flac", sound(tone(440, 0.005))
    return ("mp4", film(2)) if stage == "decode_video" else ("jpg", encoded(noise_image(0, (12, 12))))


def shard_bytes(shard, numbers, first_step):
    def members(n):
        extra = [media_field(first_step)] if first_step in MEDIA else []
        return [(f"{n:04d}.{field}", data) for field, data in [("cls", b"%d" % n), ("txt", b"text"), *extra]]

    def tar_of(chosen):
        return tar_bytes([member for n in chosen for member in members(n)])

    if shard.kind == "cut":
        whole_ones = tar_of(readable(shard, numbers))
        end = -(-len(whole_ones.rstrip(b"\0")) // 512) * 512
        return tar_of([*readable(shard, numbers), 999])[: end + 1100]
    if shard.kind == "repeated key":
        return tar_of([*numbers[:2], *numbers[1:]])
    if shard.kind == "garbage":
        return b"\1" * 2048
    return gzip.compress(tar_of(numbers), mtime=0) if shard.kind == "gzip" else tar_of(numbers)


def extension_of(case, index):
    if case.extension != "mixed":
        return case.extension
    # Names that are not listed must be tars to be read by their extensions, and a change needs one reader.
    return "tar" if case.source == "names" else ROW_FORMATS[(index + case.seed) % 4]


def rows_bytes(extension, shard, numbers):
    """The damage is of the format's own kinds, and leaves the same samples readable as it does in a tar."""
    rows = [{"cls": n, "text": str(n)} for n in readable(shard, numbers)]
    data = file_bytes(extension, rows, row_group_size=4)
    if shard.kind == "garbage":
        return bytes(2048)
    if shard.kind == "cut" and extension != "parquet":  # the gzip data ends within a further row
        return gzip.compress(data.removesuffix(b"]") + b'{"cls": 99', mtime=0)[:-8]
    if shard.kind == "repeated key" and extension in ("jsonl", "txt"):
        return data + b"\xff is a broken line\n"
    return gzip.compress(data, mtime=0) if shard.kind == "gzip" and extension != "parquet" else data


def write_tokens(path, shard, numbers, step):
    """A damaged token file is left out whole, so this cuts only one of which nothing is to be read."""
    write_megatron(path, [tokens(step, {"cls": n}) for n in readable(shard, numbers)])
    if shard.kind == "garbage":
        path.write_bytes(b"\1")


def sample_keys(case):
    """Map the number of each sample that can be read to its key."""
    keys = {}
    for index, (shard, numbers) in enumerate(zip(case.shards, numbers_by_shard(case), strict=True)):
        for row, n in enumerate(readable(shard, numbers)):
            keys[n] = f"{n:04d}" if extension_of(case, index) == "tar" else f"{index}/{row}"
    return keys


def write_data(case, folder):
    for name in ("data", "partners"):
        Path(folder, name).mkdir()
    for index, (shard, numbers) in enumerate(zip(case.shards, numbers_by_shard(case), strict=True)):
        extension = extension_of(case, index)
        if extension == "bin":
            write_tokens(Path(folder, "data", f"{index}.bin"), shard, numbers, case.steps[0])
            continue
        Path(folder, "data", f"{index}.{extension}").write_bytes(
            shard_bytes(shard, numbers, case.first_step)
            if extension == "tar"
            else rows_bytes(extension, shard, numbers)
        )
        captioned = [n for n in numbers if n % 4 or case.first_step == "join"]
        Path(folder, "partners", f"{index}.tar").write_bytes(
            tar_bytes([(f"{n:04d}.caption", b"words") for n in captioned])
        )


# The graph


@dataclass
class Repeatable:
    items: list

    def __iter__(self):
        return iter(self.items)


class Stateful(Repeatable):
    given = start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        try:
            for given, item in enumerate(self.items[start:], start + 1):
                self.given = given
                yield item
        finally:
            self.given = 0  # saved states are compared, so no pass may leave a trace in the next one's

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


@dataclass
class Dataset:
    items: list

    def __getitem__(self, index):
        return self.items[index]

    def __len__(self):
        return len(self.items)


SOURCES_OF_ITEMS = {"list": list, "iterable": Repeatable, "stateful": Stateful, "dataset": Dataset}


def is_kept(step, n):
    return (n + step.b) % (step.a + 2) != 0


def copies(step, n):
    return (n + step.b) % (step.a // 2 + 2)


def fail_on_some(step, sample):
    if not is_kept(step, number(sample)):
        raise ValueError("a bad sample")
    return sample


def hold_back(step, held, sample):
    """Collect samples, and give them all whenever one comes that would not be kept."""
    held = [*held, {"cls": number(sample)}]
    return (held, []) if is_kept(step, number(sample)) else ([], held[::-1])


def tokens(step, sample):
    """Only a document's first token is positive, so it can be found again in a row."""
    return [number(sample) + 1] + [-1] * ((n := number(sample) + step.b) % 7 + 40 * (n % 11 == 0))


def documents_in(row):
    return [{"cls": token - 1} for token in row["input_ids"].tolist() if token > 0]


def shard_number(name):
    return int(Path(name).stem)


def parts_together(pipe, step):
    with_keys = pipe.map(lambda sample: {"__key__": str(number(sample)), "cls": number(sample)})
    first, second = with_keys.split_by_key(by="__key__", a=0.3, b=0.7, seed=step.b).values()
    return first.concat(second)


def add_shard_step(pipe, step):
    return {
        "detshuffle": lambda: pipe.detshuffle(step.a, seed=step.b),
        "detshuffle whole": lambda: pipe.detshuffle(seed=step.b),
        "map": lambda: pipe.map(str, on_error="skip" if step.b % 2 else "raise"),
        "filter": lambda: pipe.filter(lambda name: is_kept(step, shard_number(name))),
        "cycle": lambda: pipe.cycle(step.a % 3 + 1),
        "resample": lambda: pipe.resample(step.a),
    }[step.name]()


def add_step(pipe, step, skip, is_split, has_tokens=False):
    if has_tokens and step.name not in TAKE_TOKENS:
        pipe, has_tokens = pipe.map(with_class), False
    other = sp.from_iterable([{"cls": n} for n in SECOND_BRANCH])
    other = other.sharding_filter() if is_split else other
    constant = sp.from_iterable([0]).cycle()
    constant = constant.replicate() if is_split else constant

    def key(sample):
        return (number(sample) * 3 + step.b) % 5

    def packed(**options):
        documents = pipe if has_tokens else pipe.map(functools.partial(tokens, step))
        return documents.pack(4 + step.a, **options).flatmap(documents_in)

    return {
        "detshuffle": lambda: pipe.detshuffle(step.a, seed=step.b),
        "detshuffle whole": lambda: pipe.detshuffle(seed=step.b),
        "filter": lambda: pipe.filter(lambda sample: is_kept(step, number(sample))),
        "flatmap": lambda: pipe.flatmap(lambda sample: [sample] * copies(step, number(sample))),
        "map": lambda: pipe.map(lambda sample, rng: {**sample, "drawn": int(rng.integers(10**6))}),
        "skipping map": lambda: pipe.map(functools.partial(fail_on_some, step), on_error=skip),
        "decode": lambda: pipe.decode(None, on_error=skip if step.b % 2 else "raise"),
        "map_batches": lambda: pipe.map_batches(lambda samples: list(map(dict, samples)), step.a),
        "map_dict": lambda: pipe.map_dict(cls=int),
        "rename": lambda: pipe.rename(label="cls").rename(cls="label", keep=False),
        "tuples": lambda: (
            pipe.to_tuple("cls")
            .map_tuple(int)
            .batch(step.a)
            .collate()
            .unbatch()
            .map(lambda row: {"cls": int(row[0])})
        ),
        "batch": lambda: (
            pipe.batch(step.a + 1).flatmap(reversed) if step.b % 2 else pipe.batch(step.a).unbatch()
        ),
        "bucket": lambda: pipe.bucket(key, batch_size=2, buffer_size=2 * step.a).unbatch(),
        "binned bucket": lambda: pipe.bucket(
            key, batch_size=3, boundaries=[1, 3], buffer_size=3 * step.a
        ).unbatch(),
        "pack": lambda: packed(window=2, mix=step.b > 2),
        "pack concat": lambda: packed(method="concat", mix=step.b > 2),
        "compose": lambda: pipe.compose(lambda samples: (s for s in samples if is_kept(step, number(s)))),
        "scan": lambda: pipe.scan(functools.partial(hold_back, step), [], flush=list),
        "concat": lambda: pipe.concat(other),
        "mux": lambda: pipe.mux(other),
        "weighted mux": lambda: pipe.mux(other, weights=[step.a, step.b + 1]),
        "bucket by total": lambda: pipe.bucket(key, max_total=4 + step.b, buffer_size=3 * step.a).unbatch(),
        "zip": lambda: pipe.zip(pipe).map(lambda pair: pair[step.b % 2]),
        "zip with a constant": lambda: pipe.zip(constant).map(lambda pair: pair[0]),
        "split_by_key": lambda: parts_together(pipe, step),
        "cycle": lambda: pipe.cycle(step.a % 2 + 1),
        "in_memory_cache": lambda: pipe.in_memory_cache().detshuffle(step.a),
        "with_length": lambda: pipe.with_length(step.a),
        "header": lambda: pipe.header(4 * step.a),
        "slice": lambda: pipe.slice(step.b, None, step.a % 3 + 1),
        "resample": lambda: pipe.resample(4 * step.a),
        "with_epoch": lambda: pipe.with_epoch(4 * step.a),
    }[step.name]()


def reads_shards(case):
    return case.source not in SOURCES_OF_ITEMS


def keeps_default_lanes(case):
    """A rank could take turns between lanes only slowly if an object of the user's has the position."""
    return case.source != "stateful"


def first_step_of(case):
    """`join` must come right after `group_by_key`, and needs listed shards."""
    if (
        not reads_shards(case)
        or case.extension != "tar"
        or (case.source == "names" and case.first_step not in MEDIA)
    ):
        return None
    return case.first_step


def with_class(sample):
    if "input_ids" in sample:
        return {"__key__": sample["__key__"], "cls": int(sample["input_ids"][0]) - 1}
    return sample if "cls" in sample else {**sample, "cls": int(sample["text"])}


def read_samples(case, folder):
    listed = [
        f"{number}.{extension_of(case, number)}"
        for number in range(len(case.shards))
        if number not in case.left_out
    ]
    data, index = [str(Path(folder, "data", name)) for name in listed], Path(folder, "index")
    if not reads_shards(case):
        items = [{"cls": n} for numbers in numbers_by_shard(case) for n in numbers]
        pipe = sp.from_iterable(SOURCES_OF_ITEMS[case.source](items))
        return pipe.sharding_filter(lanes=case.lanes) if case.split_at < 0 else pipe
    if case.source == "mixture":
        pipe = sp.mix(
            [{"shard_path": data, "name": "twice", "repeat": 2}, {"shard_path": data, "name": "once"}],
            index=index,
        )
    elif case.source == "names":
        pipe = sp.from_iterable(data)
    else:
        pipe = sp.list_shards(data, index=index if case.source == "indexed" else False)
    pipe = pipe.detshuffle() if case.has_large_files and case.extension != "tar" else pipe
    for step in case.shard_steps:
        pipe = add_shard_step(pipe, step)
    pipe = pipe.sharding_filter(lanes=case.lanes) if case.split_at < 0 else pipe
    is_damaged = any(shard.kind not in ("whole", "gzip") for shard in case.shards)
    options = {"interleave": case.interleave, "on_error": case.skip if is_damaged else "raise"}
    if case.extension == "bin":
        return pipe.load_tokens(**options)
    if case.extension != "tar":
        readers = {"parquet": pipe.load_parquet, "txt": pipe.load_lines, "mixed": pipe.load_by_extension}
        rows = readers.get(case.extension, pipe.load_jsonl)(**options)
        return rows.map(with_class) if case.extension in ("txt", "mixed") else rows
    pipe = pipe.load_tar(**options)
    if case.grouping == "members":
        pipe = pipe.filter(lambda member: not member["name"].endswith(".txt"))
    pipe = pipe.group_by_key((lambda name: name.split(".")) if case.grouping == "function" else "first_dot")
    if (first_step := first_step_of(case)) in MEDIA:
        return getattr(pipe, first_step)(8000 if first_step == "decode_audio" else 2)
    return (
        pipe
        if first_step is None
        else pipe.join(
            [Path(folder, "partners", name) for name in listed],
            missing="skip" if "skip" in first_step else "raise",
        )
    )


def build(case, folder):
    """Its items are lists of `(sample number, random draws)`."""
    pipe, is_split = read_samples(case, folder), case.split_at < 0
    has_tokens = case.extension == "bin" and reads_shards(case)
    for index, step in enumerate(case.steps):
        if index == case.split_at:
            pipe, is_split = pipe.sharding_filter(lanes=case.lanes), True
        pipe = add_step(pipe, step, case.skip, is_split, has_tokens)
        has_tokens &= step.name in TAKE_TOKENS[2:]
    pipe = pipe.map(with_class) if has_tokens else pipe
    pipe = pipe if is_split else pipe.sharding_filter(lanes=case.lanes)
    pipe = pipe.map(lambda sample, rng: (number(sample), (sample.get("drawn"), int(rng.integers(10**6)))))
    if case.excluded is not None:
        pipe = pipe.exclude(sample_keys(case)[n] for n in case.excluded)
    return pipe.batch(case.batch_size) if case.batch_size else pipe.map(lambda pair: [pair])


# What it must give


def expected_numbers(case):
    """How often each sample comes in an epoch, worked out without the library, unless the order decides."""
    shard_steps = case.shard_steps if reads_shards(case) else ()
    if any(step.name in COUNTING for step in (*shard_steps, *case.steps)):
        return None
    counts = Counter()
    for index, (shard, numbers) in enumerate(zip(case.shards, numbers_by_shard(case), strict=True)):
        times = 0 if index in case.left_out else 3 if case.source == "mixture" else 1
        for step in shard_steps:
            times *= {"filter": is_kept(step, index), "cycle": step.a % 3 + 1}.get(step.name, 1)
        counts.update(dict.fromkeys(readable(shard, numbers) if reads_shards(case) else numbers, times))
    for n in case.excluded or ():
        del counts[n]
    if first_step_of(case) == "join skipping":
        counts = Counter({n: times for n, times in counts.items() if n % 4})
    for step in case.steps:
        counts = Counter({n: times * _multiplier(step, n) for n, times in counts.items()})
        counts.update(SECOND_BRANCH if step.name in ("concat", "mux", "weighted mux") else ())
    return +counts


def _multiplier(step, n):
    if step.name in ("filter", "skipping map", "compose"):
        return is_kept(step, n)
    return {"flatmap": copies(step, n), "cycle": step.a % 2 + 1}.get(step.name, 1)


@st.composite
def changed(draw, case):
    """The case with one option, function or stage changed."""
    kind = draw(st.sampled_from(["step"] * 6 + ["shard step"] * 2 + ["added step", "reading"]))
    if kind == "added step":
        at, step = draw(st.integers(0, len(case.steps))), draw(steps_of("map", "skipping map", "with_length"))
        split_at = case.split_at + (at <= case.split_at)
        return replace(case, steps=(*case.steps[:at], step, *case.steps[at:]), split_at=split_at)
    if kind == "reading":
        name = draw(st.sampled_from(["interleave", "grouping", "batch_size", "source"]))
        other = getattr(draw(cases), name)
        is_other_data = name == "source" and {other, case.source} != {"listed", "indexed"}
        return case if is_other_data else replace(case, **{name: other})
    name = "shard_steps" if kind == "shard step" and case.shard_steps else "steps"
    steps = list(getattr(case, name))
    at = draw(st.integers(0, len(steps) - 1))
    step_name, a, b = steps[at]
    shift = draw(st.integers(1, 5))
    others = [Step(step_name, a, (b + shift) % 6), Step(step_name, (a + shift - 1) % 6 + 1, b)]
    steps[at] = draw(st.sampled_from(others))
    return replace(case, **{name: tuple(steps)})


# Changes that a run can go on after

SURVEYED_STEPS = (
    *("detshuffle", "detshuffle", "detshuffle whole", "filter", "flatmap", "map", "skipping map", "decode"),
    *("map_batches", "concat", "mux", "weighted mux", "cycle", "with_length"),
)
"""These can always tell which samples have been given."""


@st.composite
def changeable_cases(draw):
    """A case that `on_change="continue"` must never refuse."""
    case = draw(cases)
    steps = draw(st.lists(steps_of(*SURVEYED_STEPS), min_size=1, max_size=5))
    steps += draw(st.sampled_from([[], [], [Step("cycle", 1, 0), Step("detshuffle", 6, 0)]]))
    return replace(
        case,
        source=draw(st.sampled_from(["listed", "indexed", "mixture"] * 2 + ["names", "list", "dataset"])),
        shard_steps=tuple(step for step in case.shard_steps if step.name != "resample"),
        grouping=case.grouping.replace("members", "plain"),
        first_step=None,
        steps=tuple(steps),
        skip=UNLIMITED,
    )


@st.composite
def continued(draw, case):
    """The case with any of its batch size, lanes, shuffle buffers, interleave and list of shards changed."""

    def maybe(value, others):
        return draw(st.just(value) | others)

    def reshuffled(steps):
        names = st.sampled_from(["detshuffle", "detshuffle whole"])
        shuffles = st.builds(Step, names, st.integers(1, 6), st.integers(0, 5))
        return tuple(maybe(step, shuffles) if step.name.startswith("detshuffle") else step for step in steps)

    some_shards = st.frozensets(st.integers(0, len(case.shards) - 1), max_size=len(case.shards) - 1)
    return replace(
        case,
        batch_size=case.batch_size and maybe(case.batch_size, st.integers(1, 5)),
        interleave=maybe(case.interleave, st.integers(1, 4)),
        lanes=draw(st.sampled_from([case.lanes] * 6 + [None, 3])),
        steps=reshuffled(case.steps),
        shard_steps=reshuffled(case.shard_steps),
        left_out=maybe(case.left_out, some_shards)
        if case.source in ("listed", "indexed", "mixture")
        else case.left_out,
    )
