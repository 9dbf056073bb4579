"""The order, the states and the index of the stages for text, and of resizes that divide base streams.

Run this file as a script to write the golden file of a new format version. Never write an old one again.
"""

import base64
import json
import tempfile
from pathlib import Path

import pytest

import shardpipes as sp
from changes.runs import run
from row_files import numbered_files, row_number
from support import ROOT, command, ranked

GOLDEN = ROOT / "tests" / "golden" / "rows-v2.json"


def lines(folder, extension="jsonl"):
    shards = sp.list_shards(numbered_files(folder, extension, [14, 9, 11])).detshuffle().sharding_filter()
    return shards.load_by_extension(interleave=2).detshuffle(4)


def rows_of_tokens(pipe):
    return pipe.map(lambda row: [row_number(row) + 1] * (1 + row_number(row) % 3)).pack(4, window=2)


GRAPHS = {
    "jsonl": lambda folder: lines(folder).map(lambda row, rng: [row["__key__"], int(rng.integers(99))]),
    "max_total": lambda folder: lines(folder).map(row_number).bucket(lambda n: n % 5, max_total=6),
    "weighted mux": lambda folder: (
        rows_of_tokens(lines(folder))
        .mux(rows_of_tokens(lines(folder, "txt")), weights=[2, 1])
        .map(lambda row: row["input_ids"].tolist())
    ),
    "base streams": lambda folder: lines(folder).compose(iter).map(row_number),
    "earlier exclusions": lambda folder: (
        lines(folder).flatmap(lambda row: [row_number(row)] * 2).detshuffle(5)
    ),
}


def legs(name, folder):
    """Return what three legs of a run have given, the states after them, and the graph to go on with."""
    pipe, given, states = GRAPHS[name](folder), [], None
    for number, world_size in enumerate([2, 2, 2] if name == "earlier exclusions" else [2, 3, 2]):
        if number == 1 and name == "earlier exclusions":
            pipe = pipe.exclude([f"000/{n}" for n in range(14)])
        found, states = run(pipe, world_size, states, 1)
        given += found
    return given, states, pipe


def long_file(folder):
    return numbered_files(folder, "txt", [1500], lambda n: f"{n} " + "a" * 1000)[0]


@pytest.mark.parametrize("name", GRAPHS)
def test_the_order_and_the_saved_states_still_hold(name, tmp_path):
    golden = json.loads(GOLDEN.read_text())[name]
    given, _, pipe = legs(name, tmp_path)
    unresized = None if name == "earlier exclusions" else 2  # a new resize may deal in another order
    assert given[:unresized] == golden["given"][:unresized]
    assert run(pipe, 2, golden["states"], on_change="raise")[0] == golden["rest"] != []


def test_a_stored_index_of_a_text_file_is_still_used(tmp_path):
    path, folder = long_file(tmp_path), tmp_path / "shardpipes-index"
    folder.mkdir()
    for name, data in json.loads(GOLDEN.read_text())["index"].items():
        (folder / name).write_bytes(base64.b64decode(data))
    pipe = sp.list_shards(path).sharding_filter().load_lines().map(row_number)
    assert list(ranked(pipe, 3, 4)) == list(range(1125, 1500))
    # Only a reader that starts at a bookmark can pass over these two lines having become one.
    path.write_bytes(path.read_bytes().replace(b"\n", b" ", 1))
    assert (
        next(iter(ranked(sp.list_shards(path).sharding_filter().load_lines().map(row_number), 3, 4))) == 1125
    )


if __name__ == "__main__":
    golden = {}
    for name in GRAPHS:
        given, states, pipe = legs(name, Path(tempfile.mkdtemp()))
        golden[name] = {"given": given, "states": states, "rest": run(pipe, 2, states)[0]}
    command("index", path := long_file(Path(tempfile.mkdtemp())))
    files = (path.parent / "shardpipes-index").iterdir()
    golden["index"] = {file.name: base64.b64encode(file.read_bytes()).decode() for file in files}
    GOLDEN.write_text(json.dumps(golden, indent=1) + "\n")
