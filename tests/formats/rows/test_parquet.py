"""What is particular to Parquet files."""

import datetime
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardpipes as sp
from row_files import parquet_bytes
from support import (
    contents,
    encoded,
    epochs,
    loader,
    noise_image,
    ranked,
    run_script,
    sound,
    tone,
    until_error,
    write_tar,
)


def written(path, rows, **options):
    path.write_bytes(parquet_bytes(rows, **options))
    return sp.list_shards(path)


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_have_the_values_that_pyarrow_gives(tmp_path, workers):
    when = datetime.datetime(2024, 5, 6, 7)
    rows = [
        {
            "n": n,
            "s": f"é{n}" if n % 3 else None,
            "b": b"\0",
            "l": [n] * (n % 4),
            "d": [{"k": str(n)}],
            "t": when,
        }
        for n in range(50)
    ]
    table = pa.Table.from_pylist(rows).append_column("kind", pa.array(list("ab" * 25)).dictionary_encode())
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=8)
    expected = [{"__key__": f"a/{n}", **row} for n, row in enumerate(table.to_pylist())]
    pipe = sp.list_shards(tmp_path).load_parquet()
    assert len(pipe) == 50
    assert contents(epochs(pipe, 1, workers)[0]) == expected
    shuffled = sum(epochs(pipe.detshuffle().batch(20), 1, workers)[0], [])
    assert sorted(contents(shuffled), key=lambda row: row["n"]) == expected


def test_files_with_different_columns_may_share_a_batch(tmp_path):
    written(tmp_path / "a.parquet", [{"text": "a", "n": 1}] * 5)
    written(tmp_path / "b.parquet", [{"text": "b", "n": 0.5, "more": 1}] * 5)
    pipe = sp.list_shards(tmp_path).load_parquet(interleave=2)
    assert list(pipe.batch(10)) == [list(pipe)]


def test_only_the_chosen_columns_and_row_groups_are_downloaded(web):
    rows = [{"n": n, "small": os.urandom(1000), "large": os.urandom(10_000)} for n in range(800)]
    written(web.folder / "a.parquet", rows, row_group_size=100)
    shards = sp.list_shards(f"{web.url}/a.parquet").sharding_filter()
    with ranked(shards.load_parquet(["n", "small"]), 1, 2) as second:
        assert contents(second) == [
            {"__key__": f"a/{n}", "n": n, "small": rows[n]["small"]} for n in range(400, 800)
        ]
        assert 400_000 < second.stats()["bytes_downloaded"] < 600_000


def test_a_missing_column_is_named_and_never_skipped(tmp_path):
    pipe = written(tmp_path / "a.parquet", [{"text": "a"}]).load_parquet("txt", on_error="skip")
    with pytest.raises(
        sp.ShardError, match=r"no field 'txt'. Did you mean 'text'\? Its fields are \['text'\]"
    ):
        list(pipe)


@pytest.mark.parametrize("named", [True, False])
def test_the_hubs_images_and_sounds_decode_as_the_fields_of_a_tar_do(tmp_path, named):
    jpegs, flac = [encoded(noise_image(n)) for n in range(10)], sound(tone(440, 0.02))
    files = [{"bytes": data, "path": "x.JPG" if named else None} for data in jpegs]
    rows = [{"image": file, "more": [file] * 2, "audio": {"bytes": flac, "path": "a.flac"}} for file in files]
    hub = written(tmp_path / "a.parquet", rows).load_parquet()
    members = [
        (f"{n}.{name}", data)
        for n, jpeg in enumerate(jpegs)
        for name, data in [("jpg", jpeg), ("flac", flac)]
    ]
    tar = sp.list_shards(write_tar(tmp_path / "a.tar", members)).load_tar().group_by_key()

    def same(from_hub, from_tar):
        [ours], [theirs] = (epochs(pipe.batch(10).collate(), 1, 1)[0] for pipe in (from_hub, from_tar))
        sp.testing.assert_same(ours, theirs)

    pixels = tar.decode("torchrgb8").to_tuple("jpg")
    same(hub.decode("torchrgb8").to_tuple("image"), pixels)
    same(hub.decode("torchrgb8", only="image").to_tuple("image"), pixels)
    same(hub.decode("torchrgb8").map(lambda row: (row["more"][1],)), pixels)
    same(
        hub.decode(None).decode_center_crop(8, field="image").to_tuple("image"),
        tar.decode_center_crop(8).to_tuple("jpg"),
    )
    same(
        hub.decode_audio(8000, field="audio").map(lambda row: row["audio"].samples),
        tar.decode_audio(8000).map(lambda s: s["flac"].samples),
    )
    assert hub.peek(3)._repr_html_().count("<img") == 3


def test_named_graphs_take_images_labels_and_vectors(tmp_path):
    rows = [
        {"image": {"bytes": encoded(noise_image(n)), "path": None}, "label": n, "vector": [n, 0.5, 1]}
        for n in range(4)
    ]
    shards = written(tmp_path / "a.parquet", rows)
    [(images, labels)] = sp.graph(
        "image_classification", shards, image_field="image", label_field="label", image_size=8
    )
    assert (images.shape, sorted(labels.tolist())) == ((4, 3, 8, 8), [0, 1, 2, 3])
    [(vectors, labels)] = sp.graph("embeddings", shards, fields=["vector", "label"], train=False)
    assert torch.equal(vectors, torch.from_numpy(np.array([row["vector"] for row in rows])))


def test_a_damaged_row_group_raises_or_is_skipped_and_the_others_are_read(tmp_path):
    path = tmp_path / "a.parquet"
    shards = written(path, [{"n": n} for n in range(30)], row_group_size=10, write_page_checksum=True)
    data, chunk = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(1).column(0)
    data[chunk.data_page_offset - 2] ^= 1
    path.write_bytes(data)
    shards = sp.list_shards(path).sharding_filter()
    given, error = until_error(shards.load_parquet(), sp.SampleError)
    assert (len(given), error.key) == (10, "a/10")
    assert "row group 1 is damaged" in str(error)
    skipping = shards.load_parquet(on_error=sp.Skip(share=1)).map(lambda row: row["n"])
    with loader(skipping, 1) as whole:
        assert list(whole) == [*range(10), *range(20, 30)]
        assert whole.stats()["skipped"] == {"load_parquet": 10}
    assert [n for rank in range(4) for n in ranked(skipping, rank, 4)] == list(skipping)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (parquet_bytes([{"n": 1}])[:-9], "cut short"),
        (b"", "an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
    ids=["cut", "empty", "pointer"],
)
def test_a_file_with_no_footer_raises_or_is_skipped(tmp_path, data, words):
    written(tmp_path / "a.parquet", [{"n": 1}])
    (tmp_path / "b.parquet").write_bytes(data)
    given, error = until_error(sp.list_shards(tmp_path).load_parquet())
    assert (len(given), error.url) == (1, str(tmp_path / "b.parquet"))
    assert words in str(error)
    assert list(sp.list_shards(tmp_path).load_parquet(on_error="skip")) == given


def test_a_filter_that_keeps_few_rows_needs_no_large_spool(tmp_path, spool):
    rows = [{"n": n, "data": os.urandom(20_000)} for n in range(3000)]  # twice the spool's budget
    pipe = written(tmp_path / "a.parquet", rows).load_parquet().filter(lambda row: row["n"] % 30 == 0)
    found = {row["n"]: row["data"] for row in pipe.detshuffle(100)}
    assert found == {row["n"]: row["data"] for row in rows[::30]}


def test_pyarrow_is_needed_only_for_parquet_and_a_program_may_end_in_mid_read(tmp_path):
    for number in range(8):
        written(tmp_path / f"{number}.parquet", [{"text": "ab" * 500 + str(n)} for n in range(3000)])
    script = """
        import sys, shardpipes as sp
        sp.list_shards(sys.argv[1] + "/0.parquet", index=False)
        sys.modules["pyarrow.parquet"] = None
        try:
            sp.list_shards(sys.argv[1])
        except ImportError as error:
            print(error)
        del sys.modules["pyarrow.parquet"]
        next(rows := iter(sp.list_shards(sys.argv[1]).load_parquet(interleave=8)))
    """
    assert "with its `parquet` extra" in run_script(script, tmp_path)
