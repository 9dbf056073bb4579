"""A named graph gives the types that it promises, or an error that names the field and can be skipped."""

import json

import pytest
import torch

import shardpipes as sp
from row_files import file_bytes, parquet_bytes
from support import encoded, film, noise_image, sound, tone, write_tar

MEDIA = {"jpg": encoded(noise_image(0)), "flac": sound(tone(440, 0.01)), "mp4": film(2)}
CAPTIONED = {"image_text": {"image_size": 8}, "audio_text": {}, "video_text": {"image_size": 8, "frames": 2}}


def source_with(tmp_path, kind, values):
    """Return samples that have these values beside their media, and the name that leads to the values."""
    if kind == "tar":
        samples = [MEDIA | {"json": json.dumps({"x": value}).encode()} for value in values]
        members = [(f"{n}.{name}", data) for n, sample in enumerate(samples) for name, data in sample.items()]
        return write_tar(tmp_path / "a.tar", members), "json.x"
    if kind == "pipe":
        return sp.from_iterable([MEDIA | {"x": value} for value in values]), "x"
    for n, value in enumerate(values):  # the values of one Parquet file have one type
        row = {"x": value} | (MEDIA if kind == "parquet" else {})
        (tmp_path / f"{n}.{kind}").write_bytes(file_bytes(kind, [row]))
    return tmp_path, "x"


def last_column(name, source, **options):
    [batch] = sp.graph(name, source, train=False, **options)
    return batch[-1]


@pytest.mark.parametrize("kind", ["tar", "parquet", "pipe"])
def test_labels_are_int64(tmp_path, kind):
    source, field = source_with(tmp_path, kind, ["3", 4.0, True, " -1\n", 0.5, None, "cat", [1], "9" * 20])
    options = {"label_field": field, "image_size": 8}
    labels = last_column("image_classification", source, on_error="skip", **options)
    assert (labels.dtype, labels.tolist()) == (torch.int64, [3, 4, 1, -1])
    with pytest.raises(sp.SampleError, match=f"field '{field}': it must be a whole number, not 0.5"):
        last_column("image_classification", source, **options)


@pytest.mark.parametrize("kind", ["tar", "parquet", "pipe"])
@pytest.mark.parametrize("name", CAPTIONED)
def test_captions_are_strings(tmp_path, name, kind):
    source, field = source_with(tmp_path, kind, ["a", ["b", "c"], None, 7, "é"])
    assert last_column(name, source, text_field=field, on_error="skip", **CAPTIONED[name]) == ["a", "é"]
    with pytest.raises(sp.SampleError, match=rf"field '{field}': it must be text, not \['b', 'c'\]"):
        last_column(name, source, text_field=field, **CAPTIONED[name])


@pytest.mark.parametrize("kind", ["tar", "jsonl", "parquet", "pipe"])
def test_embeddings_are_stacked(tmp_path, kind):
    first, last = [[1.0, 2.0], [3.0, 4.0]], [[5, 6], [7, 8]]
    source, field = source_with(tmp_path, kind, [first, None, [[1.0], [2.0, 3.0]], [1.0, None], ["a"], last])
    assert last_column("embeddings", source, fields=[field], on_error="skip").tolist() == [first, last]
    with pytest.raises(sp.SampleError, match=f"field '{field}': it must be .*, not None"):
        last_column("embeddings", source, fields=[field])


@pytest.mark.parametrize("kind", ["tar", "jsonl", "parquet", "pipe"])
def test_documents_are_text(tmp_path, kind):
    source, field = source_with(tmp_path, kind, ["ab", None, ["c"], "d"])
    options = {"text_field": field, "length": 3, "train": False}
    [batch] = sp.graph("text_packed", source, on_error="skip", **options)
    assert bytes(batch["input_ids"][0].tolist()) == b"abd"
    with pytest.raises(
        sp.SampleError, match=f"field '{field}': it must be text or a list of tokens, not None"
    ):
        list(sp.graph("text_packed", source, **options))


def test_names_with_spaces_and_dots_and_half_of_an_emoji(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"the page": {"body.en": "😀\ud83d"}}))
    [batch] = sp.graph("text_packed", tmp_path, text_field="the page", json_key="body.en", length=7)
    assert bytes(batch["input_ids"][0].tolist()).decode() == "😀\ufffd"


def test_one_of_several_captions_is_named_by_its_place(tmp_path):
    source, _ = source_with(tmp_path, "parquet", [["a", "b"], ["c"]])
    assert last_column("image_text", source, text_field="x.0") == ["a", "c"]


def test_a_transform_gets_only_images(tmp_path):
    images = [{"bytes": MEDIA["jpg"], "path": None}, None, {"bytes": None, "path": "elsewhere.jpg"}]
    (tmp_path / "a.parquet").write_bytes(
        parquet_bytes([{"image": one, "cls": n} for n, one in enumerate(images)])
    )
    options = {"image_field": "image", "transform": lambda image: torch.tensor(image.size)}
    assert last_column("image_classification", tmp_path, on_error="skip", **options).tolist() == [0]
    with pytest.raises(sp.SampleError, match="field 'image': it must be an image, not None"):
        last_column("image_classification", tmp_path, **options)


@pytest.mark.parametrize("expect", [["text"], ["text", "float"], "text"])
def test_to_tuple_expects_a_known_kind_for_each_field(expect):
    with pytest.raises(sp.GraphError, match="expect must have"):
        sp.from_iterable([{}]).to_tuple("a", "b", expect=expect)
