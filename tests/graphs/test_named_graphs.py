"""Every named graph: its values, the same batches on any worker count, and resume at every step."""

import gzip
import json
from collections import Counter
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
import torch
from PIL import Image

import chat_models
import shardpipes as sp
from support import ROOT, command, epochs, film, frame_numbers, samples, sound, tone

COUNT = 10
SHAPES = [(64, 64), (96, 48), (48, 96)]
OPTIONS = {
    "samples": {},
    "image_classification": {"image_size": 16, "batch_size": 3},
    "image_text": {"image_size": 16, "batch_size": 3},
    "image_text in buckets": {"image_size": 32, "batch_size": 3, "aspect_ratios": [1, 2, 0.5]},
    "embeddings": {"batch_size": 3},
    "tokenized": {},
    "text_packed": {"length": 16, "batch_size": 2},
    "text_packed by concat": {"length": 16, "batch_size": 2, "method": "concat"},
    "conversations": {
        "tokenizer": chat_models.tokenizer(),
        "length": 64,
        "batch_size": 2,
        "ignore_fields": ["flac", "mp4"],
        "image_tokens": 2,
        "transform": lambda image: torch.tensor(image.size),
    },
    "preferences": {
        "tokenizer": chat_models.tokenizer(),
        "batch_size": 2,
        "ignore_fields": ["png", "flac", "mp4"],
    },
    "audio_text": {"batch_size": 3},
    "audio_text in buckets": {"batch_size": 4, "batch_seconds": 0.2},
    "video_text": {"batch_size": 3, "frames": 2, "image_size": 16},
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Each field of sample n tells n."""
    folder = tmp_path_factory.mktemp("everything")
    with sp.ShardWriter(f"{folder}/%d.tar", max_count=4) as writer:
        for n in range(COUNT):
            writer.write(
                {
                    "__key__": str(n),
                    "png": Image.new("RGB", SHAPES[n % 3], (n, n, n)),
                    "cls": n,
                    "txt": f"number {n}",
                    "json": {"text": "é" * n, "messages": chat_models.chats(n + 1)[n][:2]}
                    | {"prompt": f"q{n}", "chosen": "a", "rejected": "b"},
                    "npy": np.full(4, n, np.float16),
                    "flac": sound(tone(200, (n + 1) / 100)),
                    "mp4": film(8, first=n),
                }
            )
    return folder


def graph(case, shards, **options):
    return sp.graph(case.split()[0], shards, **{**OPTIONS[case], **options})


def rows(pipe):
    """With each caption as its number."""
    return [(*row[:-1], int(row[-1].split()[1])) for row in pipe.unbatch()]


def test_no_graph_is_left_out():
    installed = {path.stem for path in (ROOT / "graphs" / "shardgraphs").glob("[a-z]*.py")}
    assert {case.split()[0] for case in OPTIONS} == installed <= set(sp.list_graphs())


@pytest.mark.parametrize("train", [True, False], ids=["training", "evaluation"])
@pytest.mark.parametrize("case", OPTIONS)
def test_workers_change_nothing_and_every_step_resumes(case, train, shards):
    pipe = graph(case, shards, train=train)
    first, second = epochs(pipe)
    for workers in (1, 3):
        sp.testing.assert_same(epochs(pipe, workers=workers), [first, second])
    sp.testing.assert_resumable(pipe, resume_service=sp.MultiProcessingReadingService(2), epochs=1)
    if train:
        with pytest.raises(AssertionError):
            sp.testing.assert_same(first, second)
    else:
        sp.testing.assert_same(first, second)


def test_samples(shards):
    assert [sample["cls"] for sample in graph("samples", shards, train=False)] == [
        b"%d" % n for n in range(10)
    ]


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("case", ["image_text", "image_text in buckets"])
def test_image_text(case, train, shards):
    found = rows(graph(case, shards, train=train))
    assert sorted(n for _, n in found) == list(range(COUNT))
    for image, n in found:
        shape = (16, 16) if case == "image_text" else [(32, 32), (16, 48), (48, 16)][n % 3]
        sp.testing.assert_same(image, torch.full((3, *shape), n, dtype=torch.uint8))


def test_image_text_tokenizes_whole_batches(shards):
    [(_, text)] = graph("image_text", shards, train=False, tokenizer="|".join).peek()
    assert text == "number 0|number 1|number 2"


def test_embeddings(shards):
    vectors, labels = map(torch.cat, zip(*graph("embeddings", shards), strict=True))
    assert sorted(labels.tolist()) == list(range(COUNT))
    sp.testing.assert_same(vectors, labels.half()[:, None].expand(-1, 4))


@pytest.mark.parametrize("case", ["audio_text", "audio_text in buckets"])
def test_audio_text(case, shards):
    pipe = graph(case, shards)
    assert sorted(n for *_, n in rows(pipe)) == list(range(COUNT))
    for wave, length, n in rows(pipe):
        np.testing.assert_allclose(wave[:length], tone(200, (n + 1) / 100)[:, 0], atol=1e-4)
        assert not wave[length:].any()
    assert case == "audio_text" or max(waves.numel() for waves, _, _ in pipe) <= 3200


def test_video_text(shards):
    found = rows(graph("video_text", shards, train=False))
    assert [(frame_numbers(clip), n) for clip, n in found] == [([n + 2, n + 6], n) for n in range(COUNT)]
    assert found[0][0].shape == (2, 3, 16, 16)


def test_text_packed_takes_bytes_from_json_without_a_tokenizer(shards):
    options = {"text_field": "json", "json_key": "text", "eos_id": 256, "train": False, "length": 100}
    [batch] = graph("text_packed by concat", shards, **options)
    assert batch["input_ids"].tolist() == [
        [byte for n in range(COUNT) for byte in (*("é" * n).encode(), 256)]
    ]


@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_text_packed_loses_no_token_and_fills_its_rows(method, tmp_path):
    corpus, rng = " ".join(topics.values()), np.random.default_rng(0)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([corpus], vocab_size=2000, special_tokens=["<eos>"], show_progress=False)
    lengths = rng.lognormal(6, 1.3, 2000).astype(int)
    texts = [
        corpus[start : start + n] for start, n in zip(rng.integers(300_000, size=2000), lengths, strict=True)
    ]
    with sp.ShardWriter(f"{tmp_path}/%d.tar", max_count=500) as writer:
        for number, text in enumerate(texts):
            writer.write({"__key__": str(number), "txt": text})
    wanted = [[*tokenizer.encode(text).ids, 0] for text in texts]
    assert max(map(len, wanted)) > 10 * 512 > 20 * np.median(list(map(len, wanted)))

    pipe = sp.graph("text_packed", tmp_path, tokenizer=tokenizer.encode, length=512, eos_id=0, method=method)
    [batches] = epochs(pipe, 1, workers=2)
    tokens, numbers = (
        torch.cat([batch[name] for batch in batches]) for name in ("input_ids", "document_ids")
    )
    assert Counter(tokens[numbers > 0].tolist()) == Counter(token for text in wanted for token in text)
    assert (numbers > 0).float().mean() >= 0.98


def test_text_packed_takes_a_transformers_tokenizer(shards):
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    [[batch]] = epochs(sp.graph("text_packed", shards, tokenizer=tokenizer, length=90, train=False), 1, 1)
    assert tokenizer.decode(batch["input_ids"][0]) == "".join(f"number {n}</s>" for n in range(COUNT))


def test_a_misspelt_option_lists_those_of_the_graph_and_of_samples(shards):
    with pytest.raises(sp.GraphError, match=r"'embeddings'.*Did you mean 'shuffle_buffer'.*batch_size"):
        sp.graph("embeddings", shards, shufle_buffer=3)


def test_another_package_adds_a_graph(shards, tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(
        "import shardpipes as sp\n"
        "def keys(urls, *, size=5, **reading):\n"
        "    'Keys, \\x1b[2J in lists.'\n"
        "    return sp.graph('samples', urls, **reading).map(lambda s: s['__key__']).batch(size)\n"
    )
    (info := tmp_path / "theirs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[shardpipes.graphs]\nkeys = theirs:keys\nbroken = absent:graph\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    listed = json.loads(command("graphs", "--json").stdout)
    assert (listed["keys"]["options"]["size"], listed["keys"]["options"]["train"]) == ("5", "True")
    assert "cannot be loaded" in listed["broken"]["doc"]
    text = command("graphs").stdout
    assert "keys\n    Keys, \\x1b[2J in lists.\n    size=5  train=True" in text
    assert json.loads(command("run", "keys", shards, "--json").stdout)["samples"] == COUNT


@pytest.mark.parametrize(
    ("case", "fields", "options"),
    [
        ("image_classification", {"image_field": "png", "label_field": "cls"}, {}),
        ("image_classification", {"image_field": "png"}, {"transform": lambda image: image.getpixel((0, 0))}),
        ("image_text", {"image_field": "png", "text_field": "txt"}, {}),
        ("embeddings", {"fields": "npy"}, {}),
        ("text_packed", {"text_field": "json"}, {"json_key": "text"}),
        ("audio_text", {"audio_field": "flac", "text_field": "txt"}, {}),
        ("video_text", {"video_field": "mp4", "text_field": "txt"}, {}),
    ],
)
def test_gzipped_fields_give_the_same_batches(shards, tmp_path, case, fields, options):
    with sp.TarWriter(tmp_path / "a.tar") as writer:
        for sample in samples(shards):
            writer.write(sample | {f"{field}.gz": gzip.compress(sample[field]) for field in fields.values()})
    gzipped = {option: f"{field}.gz" for option, field in fields.items()}
    sp.testing.assert_same(
        list(graph(case, tmp_path, train=False, **gzipped, **options)),
        list(graph(case, tmp_path, train=False, **fields, **options)),
    )


@pytest.mark.parametrize("library", ["tokenizers", "transformers"])
def test_text_packed_uses_a_batch_call_and_keeps_its_rows_states_and_later_draws(shards, library):
    from transformers import PreTrainedTokenizerFast

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.train_from_iterator(
        [f"number {n}" for n in range(5)], tokenizers.trainers.BpeTrainer(show_progress=False)
    )
    in_batches = tokenizer if library == "tokenizers" else PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    one_by_one, batched = (
        sp.graph("text_packed", shards, tokenizer=given, length=4, batch_size=2, eos_id=99).map(
            lambda batch, rng: (batch, rng.random())
        )
        for given in (tokenizer.encode, in_batches)
    )
    assert "map_batches" in batched.explain()
    first, second = (
        sp.DataLoader2(one_by_one),
        sp.DataLoader2(batched, reading_service=sp.MultiProcessingReadingService(1)),
    )
    start = next(iter(first))
    second.load_state_dict(first.state_dict())
    sp.testing.assert_same([start, *second], list(one_by_one))
