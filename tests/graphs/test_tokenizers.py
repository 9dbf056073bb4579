"""`text_packed` with the tokenizers of several libraries, against each library's own tokens."""

import json
import os

import fastokens
import pytest
import tiktoken
import tokenizers

import shardpipes as sp
from support import loader, run_script

TEXTS = [
    "One short text.",
    "",
    "Grüße aus 東京 <eos> and more " * 20,
    *(f"line {n} of many" for n in range(150)),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, vocab_size=300, special_tokens=["<eos>"], show_progress=False)
    trained.save(str(folder / "plain.json"))
    trained.enable_truncation(5)
    trained.enable_padding(length=9)
    trained.save(str(folder / "tokenizer.json"))
    return folder


def packed(folder, tokenizer, workers=0):
    options = {"tokenizer": tokenizer, "eos_id": 999, "length": 32, "method": "concat", "train": False}
    with loader(sp.graph("text_packed", folder / "a.jsonl", **options), workers) as batches:
        return [
            token for batch in batches for token in batch["input_ids"][batch["document_ids"] > 0].tolist()
        ]


def expected(encode):
    return [token for text in TEXTS for token in [*encode(text), 999]]


@pytest.fixture(scope="module")
def plain(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "plain.json"))
    return expected(lambda text: tokenizer.encode(text).ids)


@pytest.mark.parametrize("name", ["", "tokenizer.json"])
def test_a_folder_or_a_file_is_loaded_without_its_limits(folder, plain, name):
    assert packed(folder, folder / name) == packed(folder, str(folder / name), workers=1) == plain


@pytest.mark.parametrize("name", ["a.jsonl", "missing/folder/", "empty"])
def test_a_tokenizer_that_cannot_be_loaded_is_named(folder, name):
    (folder / "empty").mkdir(exist_ok=True)
    with pytest.raises(sp.GraphError, match=f"{name.rstrip('/')}' cannot be loaded"):
        packed(folder, folder / name)


@pytest.mark.parametrize("workers", [0, 1])
def test_tiktoken_takes_a_special_token_for_text(folder, workers):
    ranks = {bytes([n]): n for n in range(256)} | {b"li": 256, b"ne": 257}
    encoding = tiktoken.Encoding(
        "t", pat_str=r"\s*\S+|\s+", mergeable_ranks=ranks, special_tokens={"<eos>": 258}
    )
    assert packed(folder, encoding, workers) == expected(encoding.encode_ordinary)


@pytest.mark.parametrize("workers", [0, 1])
def test_fastokens_gives_its_own_tokens_and_may_not_truncate(folder, workers):
    tokenizer = fastokens.Tokenizer.from_file(str(folder / "plain.json"))
    assert packed(folder, tokenizer, workers) == expected(lambda text: tokenizer.encode(text).ids)
    tokenizer.enable_truncation(5)
    with pytest.raises(sp.GraphError, match="no_truncation"):
        packed(folder, tokenizer)


def test_version_1_of_tokenizers_needs_no_transformers(folder, plain):
    if not (path := os.environ.get("SHARDPIPES_TOKENIZERS_1")):
        pytest.skip("SHARDPIPES_TOKENIZERS_1 names no folder with that version, as `make test` does")
    script = """
        import json, sys
        sys.path.insert(0, sys.argv[1])
        import tokenizers, shardpipes as sp
        from support import loader

        def packed(tokenizer, context):
            options = {"tokenizer": tokenizer, "eos_id": 999, "method": "concat", "train": False}
            with loader(sp.graph("text_packed", f"{sys.argv[2]}/a.jsonl", **options), 1, context) as rows:
                return [n for one in rows for n in one["input_ids"][one["document_ids"] > 0].tolist()]

        tokenizer = tokenizers.Tokenizer.from_file(f"{sys.argv[2]}/tokenizer.json")
        forms = sys.argv[2], tokenizer, tokenizer.compile(), tokenizer.compile().encode
        found = [*(packed(form, "fork") for form in forms), packed(tokenizer, "spawn")]
        assert tokenizer.truncation is not None and "transformers" not in sys.modules
        print(json.dumps([tokenizers.__version__, found]))
    """
    assert json.loads(run_script(script, path, folder)) == ["1.0.1", [plain] * 5]
