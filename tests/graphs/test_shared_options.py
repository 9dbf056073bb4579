"""What all the named graphs have in common: a pipe of samples as the source, and the same options."""

import io
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import shardpipes as sp
from shardpipes._graph.named_graphs import options_of
from support import encoded, film, noise_image, number, ranked, samples, sound, tone, write_tar

SMALL = {"image_size": 16}
OPTIONS = {
    "image_classification": SMALL,
    "image_text": SMALL,
    "audio_text": {},
    "video_text": SMALL | {"frames": 2},
    "embeddings": {},
    "text_packed": {"length": 6},
}
PATHS = {
    "image_classification": {"label_field": "json.meta.label"},
    "embeddings": {"fields": ["npy", "json.meta.label"]},
}


def members(n, key, encoding):
    np.save(array := io.BytesIO(), np.full(2, n))
    fields = {
        "jpg": encoded(noise_image(n)),
        "flac": sound(tone(440, 0.01)),
        "mp4": film(2),
        "npy": array.getvalue(),
    }
    fields |= {"cls": b"%d" % n, "txt": f"café{n}".encode(encoding)}
    fields["json"] = json.dumps({"meta": {"label": n, "caption": f"café{n}"}}).encode()
    return [(f"{key}.{name}", data) for name, data in fields.items()]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    kinds = {"plain": ("{}", "utf-8"), "dotted": ("v1.{}", "utf-8"), "latin": ("{}", "cp1252")}
    return {
        name: write_tar(
            folder / f"{name}.tar", [one for n in range(7) for one in members(n, key.format(n), encoding)]
        )
        for name, (key, encoding) in kinds.items()
    }


def graph(name, source, **options):
    return sp.graph(name, source, **{"batch_size": 2, "train": False} | OPTIONS[name] | options)


def numbers(batches):
    """The last part of a batch is its labels or captions, which end in the samples' numbers."""
    found = []
    for batch in batches:
        last = (
            [bytes(row.tolist()).decode() for row in batch["input_ids"]] if type(batch) is dict else batch[-1]
        )
        found += last.tolist() if torch.is_tensor(last) else [int(text.removeprefix("café")) for text in last]
    return found


@pytest.mark.parametrize("name", OPTIONS)
def test_a_pipe_of_samples_is_split_and_shuffled_unless_it_has_been(shards, name):
    odd = samples(shards["plain"]).filter(lambda sample: number(sample) % 2)
    assert sorted(numbers(graph(name, odd))) == [1, 3, 5]
    for source in samples(shards["plain"]).map(dict), sp.from_iterable(list(samples(shards["plain"]))):
        by_rank = [numbers(ranked(graph(name, source, train=True), rank, 2)) for rank in range(2)]
        assert sorted(map(sorted, by_rank)) == [[0, 2, 4, 6], [1, 3, 5]] != by_rank
    ready, direct = (
        graph(name, sp.graph("samples", shards["plain"]), train=True),
        graph(name, shards["plain"], train=True),
    )
    sp.testing.assert_same(list(ranked(ready, 1, 2)), list(ranked(direct, 1, 2)))
    with pytest.raises(sp.GraphError, match="pass cache_dir to the stage that reads it"):
        graph(name, odd, cache_dir="cache")


@pytest.mark.parametrize("name", OPTIONS)
def test_drop_last_keys_with_dots_encodings_and_paths(shards, name):
    everything = list(range(7))
    assert len(numbers(graph(name, shards["plain"], drop_last=True))) == 6
    assert sorted(numbers(graph(name, shards["dotted"], key="last_dot"))) == everything
    assert sorted(numbers(graph(name, shards["dotted"], key=lambda name: name.rsplit(".", 1)))) == everything
    assert sorted(numbers(graph(name, shards["latin"], encoding="cp1252"))) == everything
    inside = PATHS.get(name, {"text_field": "json.meta.caption"})
    assert sorted(numbers(graph(name, shards["latin"], **inside))) == everything


def test_a_path_into_a_column_of_rows(tmp_path):
    (tmp_path / "0.jsonl").write_text('{"meta": {"text": "café3", "label": 3}, "npy": [1, 2]}')
    assert numbers(graph("text_packed", tmp_path, text_field="meta.text")) == [3]
    assert numbers(graph("embeddings", tmp_path, fields=["npy", "meta.label"])) == [3]


@pytest.mark.parametrize("name", sorted(set(OPTIONS) - {"text_packed"}))
def test_transform(shards, name):
    [first, *_] = graph(name, shards["plain"], transform=lambda value: torch.full([3], len(np.shape(value))))
    dimensions = {"audio_text": 1, "embeddings": 1, "video_text": 4}.get(name, 3)
    assert first[0].tolist() == [[dimensions] * 3] * 2


@pytest.mark.parametrize("name", ["image_classification", "image_text", "video_text"])
def test_normalize(shards, name):
    plain, scaled = (
        graph(name, shards["plain"], normalize=how).peek()[0][0] for how in (False, ([0.5] * 3, [2] * 3))
    )
    torch.testing.assert_close(scaled, (plain / 255 - 0.5) / 2)


def test_the_options_of_a_join(shards, tmp_path):
    partner = write_tar(tmp_path / "other.tar", [("2.cls", b"9")])
    joined = graph(
        "embeddings", shards["plain"], fields="new.cls", join=partner, prefix="new.", missing="skip"
    )
    assert numbers(joined) == [9]


@pytest.mark.parametrize("name", OPTIONS)
def test_an_error_advises_only_options_that_the_graph_has(shards, name, tmp_path):
    np.save(pickled := io.BytesIO(), np.array([{}]))
    odd = {
        "0.npy": pickled.getvalue(),
        "0.cls": b"cat",
        "0.jpg": b"",
        "0.txt": b"\xff",
        "0.mp4": b"",
        "0.flac": b"",
    }
    partner = write_tar(tmp_path / "partner.tar", [("9.txt", b"")])
    mistakes = [(shards["dotted"], {}), (write_tar(tmp_path / "odd.tar", odd.items()), {})]
    mistakes += [(shards["plain"], {"join": other}) for other in (shards["plain"], partner)]
    advised = set()
    for source, options in mistakes:
        with pytest.raises(sp.SampleError) as caught:
            list(graph(name, source, **options))
        message = " ".join([caught.value.args[0], *getattr(caught.value, "__notes__", ())])
        for_the_graph = re.sub(r"pipe of your own.*?\)\.", "", message)
        assert not re.search(r"\w\(\w+=", for_the_graph)
        advised |= set(re.findall(r"(\w+)=", for_the_graph))
    assert {"key", "prefix", "missing", "on_error"} <= advised <= options_of(name).keys()


@pytest.mark.parametrize("train", [False, True])
def test_aspect_ratios_crop_so_that_a_circle_stays_round(tmp_path, train):
    def circle(width, height):
        ImageDraw.Draw(image := Image.new("RGB", (width, height))).circle(
            (width / 2, height / 2), 60, "white"
        )
        return encoded(image, "PNG")

    sizes = [(240, 240), (280, 240), (340, 240), (600, 240), (240, 290), (240, 500), (250, 240)]
    pairs = [[(f"{n}.png", circle(*size)), (f"{n}.txt", b"")] for n, size in enumerate(sizes)]
    shard = write_tar(tmp_path / "0.tar", sum(pairs, []))
    options = {"image_size": 256, "aspect_ratios": [0.75, 1, 1.33], "train": train}
    circles = [image[0] > 127 for images, _ in graph("image_text", shard, **options) for image in images]
    assert len({circle.shape for circle in circles}) == 3
    assert [circle.any(0).sum() / circle.any(1).sum() for circle in circles] == pytest.approx(
        [1] * 7, abs=0.02
    )
    assert {len(images) for images, _ in graph("image_text", shard, drop_last=True, **options)} == {2}


@pytest.mark.parametrize(
    ("name", "option", "wanted"),
    [
        ("image_classification", {"label_field": "json.meta.caption"}, "a whole number, not 'café0'"),
        *[
            (name, {"text_field": "json.meta.label"}, "text, not 0")
            for name in ("image_text", "audio_text", "video_text")
        ],
    ],
)
def test_a_value_from_json_must_be_of_the_right_kind(shards, name, option, wanted):
    with pytest.raises(sp.SampleError, match=f"key '0', field 'json.meta.*must be {wanted}"):
        list(graph(name, shards["plain"], **option))


def test_a_label_in_json_may_be_digits_or_a_whole_float(tmp_path):
    fields = [
        {"jpg": encoded(noise_image(0)), "json": b'{"label": %s}' % label} for label in (b'"3"', b"4.0")
    ]
    shard = write_tar(
        tmp_path / "0.tar", [(f"{n}.{name}", data) for n in range(2) for name, data in fields[n].items()]
    )
    [(_, labels)] = graph("image_classification", shard, label_field="json.label")
    assert (labels.dtype, labels.tolist()) == (torch.int64, [3, 4])
