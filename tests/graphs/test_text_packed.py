"""The graph `text_packed` on files of rows, and with sources that are weighed by tokens."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import tokenizers
import torch

import shardpipes as sp
from row_files import READERS, numbered_files
from support import ranked

WEIGHTS = {"short": 0.7, "long": 0.2, "awkward": 0.1}


@pytest.mark.parametrize("extension", READERS)
def test_the_extension_chooses_the_reader(tmp_path, extension):
    files = numbered_files(tmp_path, extension, [7, 5])
    [batch] = sp.graph("text_packed", files, length=15, train=False, method="concat", labels=True)
    assert bytes(batch["input_ids"][0].tolist()) == b"01234567891011\0"
    assert batch["labels"][0].tolist() == [-100] * 11 + [ord("0"), -100, ord("1"), -100]


@pytest.fixture
def sources(tmp_path):
    """Each source is written in a letter of its own. Those of the last fill only 60% of a row each."""
    sizes = np.random.default_rng(0).integers(1, 20, 3000).tolist()
    return {
        "short": numbered_files(tmp_path / "short", "jsonl", [1500, 1500], lambda n: "a" * sizes[n]),
        "long": numbered_files(tmp_path / "long", "parquet", [60], lambda n: "b" * 40 * sizes[n]),
        "awkward": numbered_files(tmp_path / "awkward", "txt", [700], lambda n: "c" * 38),
    }


def test_token_shares_keep_to_the_weights_also_across_a_resize(sources):
    pipe = sp.graph("text_packed", sources, weights=WEIGHTS, length=64, batch_size=10, shuffle_buffer=50)
    states, totals = None, Counter()
    for world_size, steps in (2, 200), (3, 200):
        loaders = [ranked(pipe, rank, world_size) for rank in range(world_size)]
        for loader in loaders:
            if states:
                loader.load_state_dict(states)
            tokens = torch.cat([batch["input_ids"] for batch in islice(loader, steps)])
            counts = {
                name: int((tokens == ord(letter)).sum()) for name, letter in zip(WEIGHTS, "abc", strict=True)
            }
            assert {name: source["tokens"] for name, source in loader.stats()["sources"].items()} == counts
            totals.update(counts)
        states = [loader.state_dict() for loader in loaders]
        assert {name: count / totals.total() for name, count in totals.items()} == pytest.approx(
            WEIGHTS, rel=0.01
        )
    repeats = {name: source["repeats"] for name, source in loader.stats()["sources"].items()}
    sizes = {
        name: sum(len(row["text"]) for row in sp.graph("samples", urls)) for name, urls in sources.items()
    }
    assert repeats == pytest.approx({name: totals[name] // sizes[name] for name in WEIGHTS}, abs=2)
    assert repeats["short"] > 10


def test_a_source_that_has_nothing_for_any_rank_is_named(sources):
    nothing = [f"{sources['long'][0].stem}/{n}" for n in range(60)]
    long = sp.graph("samples", sources["long"]).exclude(nothing)
    pipe = sp.graph("text_packed", sources | {"long": long}, weights=WEIGHTS, length=64)
    with pytest.raises(sp.SampleError, match=r"gave nothing to repeat.*the source 'long'"):
        list(islice(ranked(pipe, 70, 80), 3))


def test_a_source_may_have_fewer_documents_than_there_are_ranks(sources):
    pipe = sp.graph("text_packed", sources, weights=WEIGHTS, length=64)
    assert any((batch["input_ids"] == ord("b")).any() for batch in islice(ranked(pipe, 70, 80), 3))


def test_without_training_each_source_is_read_once(sources):
    batches = sp.graph("text_packed", list(sources.values()), weights=[1, 1, 1], length=64, train=False)
    assert sum(int((batch["input_ids"] == ord("c")).sum()) for batch in batches) == 700 * 38


@pytest.mark.parametrize("weights", [[1, 1, 1], {"short": 1}, None])
def test_weights_that_do_not_fit_the_sources_are_refused(sources, weights):
    with pytest.raises(sp.GraphError, match="two dicts that have the same names"):
        sp.graph("text_packed", sources, weights=weights)


def word_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "a": 1, "end": 2}, "pad"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def in_transformers(tokenizer):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=4)


def tokens_of(tmp_path, tokenizer, **options):
    (tmp_path / "a.txt").write_text("a " * 9 + "\na\n")
    options |= {"tokenizer": tokenizer, "length": 50, "method": "concat", "train": False}
    [batch] = sp.graph("text_packed", tmp_path, **options)
    return batch["input_ids"][batch["document_ids"] > 0].tolist()


FORMS = {"itself": lambda raw: raw, "its method": lambda raw: raw.encode, "transformers": in_transformers}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("setting", ["truncation", "padding"])
def test_a_tokenizers_settings_change_no_token_and_stay_as_they_are(tmp_path, form, setting):
    raw = word_tokenizer()
    raw.enable_truncation(4) if setting == "truncation" else raw.enable_padding(length=12)
    given = FORMS[form](raw)
    backend = getattr(given, "backend_tokenizer", raw)
    before = backend.to_str()
    assert tokens_of(tmp_path, given) == [1] * 10
    assert backend.to_str() == before


def test_a_function_that_hides_a_truncating_tokenizer_is_refused(tmp_path):
    (raw := word_tokenizer()).enable_truncation(4)
    with pytest.raises(sp.SampleError, match="has truncated or padded"):
        tokens_of(tmp_path, lambda text: raw.encode(text))


@pytest.mark.parametrize("form", FORMS)
def test_an_end_token_that_the_tokenizer_adds_is_not_added_again(tmp_path, form):
    raw = word_tokenizer()
    raw.post_processor = tokenizers.processors.TemplateProcessing("$A end", special_tokens=[("end", 2)])
    assert tokens_of(tmp_path, FORMS[form](raw), eos_id=2) == [*[1] * 9, 2, 1, 2]
    assert tokens_of(tmp_path, FORMS[form](raw), eos_id=7) == [*[1] * 9, 2, 7, 1, 2, 7]
