"""What `inspect` and `check` say of a dataset as a whole."""

import io
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from shardpipes._cli.app import app, main
from support import encoded, noise_image, write_tar


def output(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def shard(path, count=4, size=(8, 6), image="jpg", vector=None, **changes):
    np.save(array := io.BytesIO(), np.zeros(4, "f4") if vector is None else vector)
    members = []
    for n in range(count):
        fields = {
            image: encoded(noise_image(n, size), "PNG" if image == "png" else "JPEG"),
            "npy": array.getvalue(),
        }
        fields |= {"json": json.dumps({"meta": {"label": "cat" if n else "dog"}}).encode(), **changes}
        members += [(f"{n}.{name}", data) for name, data in fields.items() if data is not None]
    return write_tar(path, members)


def test_inspect_shows_the_distribution_of_labels_and_image_sizes(tmp_path):
    shard(tmp_path / "0.tar", 7), shard(tmp_path / "1.tar", 3, (20, 40), "png")
    arguments = "inspect", tmp_path, "--count", "json.meta.label", "--sizes"
    report = json.loads(output(*arguments, "--json"))
    assert (report["samples"], report["counts"]) == (10, {"cat": 8, "dog": 2})
    assert report["image_sizes"]["commonest"] == {"8x6": 7, "20x40": 3}
    assert report["image_sizes"]["height"] == {"least": 6, "5%": 6, "median": 6, "95%": 40, "most": 40}
    text = output(*arguments)
    assert f"'cat': 8  80.0% {'#' * 30}\n" in text
    assert "width: least 8, 5% 8, median 8, 95% 20, most 20" in text
    misspelt = output("inspect", tmp_path, "--count", "json.meta.lable", status=1)
    assert misspelt.count("'json.meta' has no 'lable'") == 1


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"image": "png"}, None),
        ({"json": None}, "4 of its 4 samples lack 'json', which other shards have."),
        ({"txt": b"words"}, "it has 'txt', which other shards lack."),
        ({"vector": np.zeros(5, "f4")}, "'npy' is float32 (5,), but float32 (4,) in other shards."),
        ({"vector": np.zeros(4, "f2")}, "'npy' is float16 (4,), but float32 (4,) in other shards."),
        ({"size": (9, 6)}, "an image is (6, 9), but (6, 8) in other shards."),
    ],
)
def test_check_reports_the_shard_that_differs_from_the_rest(tmp_path, change, difference):
    odd, *_ = shard(tmp_path / "0.tar", **change), shard(tmp_path / "1.tar"), shard(tmp_path / "2.tar")
    report = json.loads(output("check", tmp_path, "--workers", 0, "--json"))
    assert report["differences"] == ([{"shard": str(odd), "difference": difference}] if difference else [])
    assert (difference or "no problems.") in output("check", tmp_path, "--workers", 0)


def test_shapes_that_vary_everywhere_are_no_difference(tmp_path):
    for n in range(5):
        shard(tmp_path / f"{n}.tar", size=(8 + n, 6), vector=np.zeros(n))
    assert output("check", tmp_path, "--workers", 0).endswith("no problems.\n")


def test_the_command_prints_the_notes_of_an_error(tmp_path, monkeypatch):
    write_tar(tmp_path / "0.tar", [("0.npy", b"broken"), ("0.cls", b"1")])
    monkeypatch.setattr("sys.argv", ["shardpipes", "run", "embeddings", str(tmp_path), "--workers", "1"])
    with pytest.raises(SystemExit, match=r"field 'npy'.*\n`shardpipes check` lists damaged samples"):
        main()
