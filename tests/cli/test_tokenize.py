"""`shardpipes tokenize`, and what megatron-core and torchtitan make of token files."""

import gzip
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import tokenizers

import shardpipes as sp
from row_files import file_bytes
from support import ROOT, command, eventually, pretrainers, run_script, torchrun

TEXTS = {
    "a.jsonl": [f"line {n} of many" for n in range(700)],
    "more/b.jsonl.gz": ["", "Grüße aus 東京", "it ends <eos>"],
    "more/c.jsonl": [],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, trained = tmp_path_factory.mktemp("model"), tokenizers.ByteLevelBPETokenizer()
    texts = [text for some in TEXTS.values() for text in some]
    trained.train_from_iterator(texts, vocab_size=300, special_tokens=["<pad>", "<eos>"], show_progress=False)
    trained.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<eos>"}')
    return folder


@pytest.fixture
def corpus(tmp_path):
    for name, texts in TEXTS.items():
        (path := tmp_path / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file_bytes(name.partition(".")[2], [{"text": text} for text in texts]))
    return tmp_path / "corpus"


@pytest.fixture(scope="module")
def expected(model):
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    encoded = (tokenizer.encode(text).ids for some in TEXTS.values() for text in some)
    return [ids if ids[-1:] == [1] else [*ids, 1] for ids in encoded]


def tokenize(corpus, model, *options, out=None):
    return command("tokenize", corpus, out or corpus.parent / "out", "--tokenizer", model, *options)


def stored(folder):
    return [one["input_ids"].tolist() for one in sp.list_shards(folder).load_tokens()]


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".receipt"]
    return sorted(str(path.relative_to(folder)) for path in paths)


def test_each_file_becomes_a_pair_and_only_what_has_changed_is_done_again(corpus, model, expected):
    result, out = tokenize(corpus, model), corpus.parent / "out"
    total = sum(map(len, expected))
    assert result.stdout == f"Wrote {total:,} tokens of 703 documents to 3 files. Each ends in the token 1.\n"
    assert files_in(out) == [f"{stem}.{end}" for stem in ("a", "more/b", "more/c") for end in ("bin", "idx")]
    assert stored(out) == expected
    assert (out / "a.bin").stat().st_size == 2 * sum(map(len, expected[:700]))
    (corpus / "more/c.jsonl").write_text('{"text": "<eos>"}')
    report = json.loads(tokenize(corpus, model, "--json").stdout)
    assert (report["kept"], report["documents"]) == (2, 1)
    assert stored(out) == [*expected, [1]]
    assert "tokenized already" in tokenize(out, model, out=corpus.parent / "again").stderr


def test_a_terminal_shows_the_progress(corpus, model):
    ours, terminal = os.openpty()
    line = [
        sys.executable,
        "-m",
        "shardpipes",
        "tokenize",
        corpus,
        corpus.parent / "out",
        "--tokenizer",
        model,
    ]
    with open(ours, "rb", 0) as screen, open(terminal, "wb"):
        subprocess.run(line, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "99"}, check=True)
        assert re.search(rb"0 of 3, [\d,]+ tokens", screen.read(4096))


def test_other_options_do_not_mix_with_earlier_files(corpus, model, expected):
    assert tokenize(corpus, model).returncode == 0
    assert "not written with this tokenizer and these options" in tokenize(corpus, model, "--no-eos").stderr
    assert stored(corpus.parent / "out") == expected
    assert tokenize(corpus, model, "--no-eos", "--overwrite").returncode == 0
    assert stored(corpus.parent / "out")[0] == expected[0][:-1]


def test_a_folder_never_gets_a_document_twice_or_loses_another_sources(tmp_path, model):
    for language in "en", "de":
        (tmp_path / "in" / language).mkdir(parents=True)
        (path := tmp_path / "in" / language / "a.jsonl").write_text(json.dumps({"text": language}))
        os.utime(path, (1, 1))
    out = tmp_path / "out"
    assert tokenize(tmp_path / "in" / "en", model, out=out).returncode == 0
    english = stored(out)
    assert "has the tokens of another file" in tokenize(tmp_path / "in" / "de", model, out=out).stderr
    assert "this command would not write" in tokenize(tmp_path / "in", model, out=out).stderr
    (out / "a.idx").unlink()
    (tmp_path / "in" / "en").rename(moved := tmp_path / "moved")
    assert "to 1 file" in tokenize(moved, model, out=out).stdout
    assert stored(out) == english


def test_a_large_vocabulary_gets_wide_tokens_and_an_unknown_end_token_is_asked_for(corpus, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "end": 70_000}, unk_token="?"))
    words.save(path := str(tmp_path / "tokenizer.json"))
    assert "Pass --eos-id or --no-eos" in tokenize(corpus, path).stderr
    assert "up to 70000" in tokenize(corpus, path, "--eos-id", 70_001).stderr
    assert tokenize(corpus, path, "--eos-id", 70_000).returncode == 0
    assert stored(tmp_path / "out")[0] == [0, 70_000]


@pytest.mark.parametrize(("damage", "problem"), [("cut", "cut short"), ("line", "line 2 cannot be read")])
def test_a_damaged_input_is_named_and_leaves_no_output(corpus, model, expected, damage, problem):
    path = corpus / "more/b.jsonl.gz"
    whole = path.read_bytes()
    path.write_bytes(whole[:-9] if damage == "cut" else gzip.compress(b'{"text": "a"}\n{"text\n'))
    result = tokenize(corpus, model)
    assert (result.returncode, "b.jsonl.gz" in result.stderr, problem in result.stderr) == (1, True, True)
    assert "Traceback" not in result.stderr
    assert files_in(corpus.parent / "out") == ["a.bin", "a.idx"]
    path.write_bytes(whole)
    assert "Kept 1 file" in tokenize(corpus, model).stdout
    assert stored(corpus.parent / "out") == expected


def test_a_killed_run_continues_and_leaves_nothing_behind(corpus, model, expected, web):
    sources, out = [f"{web.url}/corpus/{name}" for name in TEXTS], corpus.parent / "out"
    web.fault = lambda request: "stall" if request.path.endswith(".gz") and (out / "a.bin").exists() else None
    arguments = ["tokenize", *sources, out, "--tokenizer", model, "--workers", "0"]
    with subprocess.Popen([sys.executable, "-m", "shardpipes", *arguments]) as job:
        try:
            eventually(lambda: job.poll() is not None or list(out.glob("more/.*.partial")))
        finally:
            job.send_signal(signal.SIGKILL)
    web.fault = lambda request: None
    assert "Kept 1 file" in command(*arguments).stdout
    assert (stored(out), len(files_in(out))) == (expected, 6)


def test_ranks_divide_the_files_and_may_write_to_a_store(corpus, model, expected, s3):
    (script := corpus.parent / "job.py").write_text("from shardpipes._cli.app import main\nmain()")
    result = torchrun(2, script, "tokenize", corpus, f"{s3.bucket}/out", "--tokenizer", model, "--json")
    reports = [json.loads(line) for line in result.stdout.replace("}{", "}\n{").splitlines() if line]
    assert sorted(len(report["files"]) for report in reports) == [1, 2], result.stderr
    assert stored(f"{s3.bucket}/out") == expected


def test_megatron_core_reads_our_files_and_we_read_its_own(corpus, model, expected, tmp_path):
    script = """
        import json, numpy as np, torch
        from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

        print(json.dumps([one.tolist() for name in ("a", "more/b") for one in IndexedDataset(f"out/{name}")]))
        for dtype, is_multimodal in (np.uint16, False), (np.int32, True):
            builder = IndexedDatasetBuilder(f"{dtype.__name__}.bin", dtype, is_multimodal)
            builder.add_document([1, 2, 3], [2, 1], [0, 1])
            builder.add_item(torch.tensor([60000, 5]))
            builder.end_document()
            builder.finalize(f"{dtype.__name__}.idx")
    """
    tokenize(corpus, model)
    output = run_script(script, env={"PYTHONPATH": pretrainers()}, cwd=tmp_path, stderr=subprocess.DEVNULL)
    assert json.loads(output.splitlines()[-1]) == expected
    assert stored(tmp_path / "*.bin") == [[1, 2, 3], [60000, 5]] * 2


def test_the_loader_for_torchtitan_gives_its_microbatches_and_resumes_from_a_checkpoint(
    corpus, model, tmp_path
):
    script = """
import itertools, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.types import DatasetBuildContext
from torchtitan.components.tokenizer import HuggingFaceTokenizer
from with_torchtitan import ShardpipesLoader

dist.init_process_group("gloo")
tokenizer = HuggingFaceTokenizer(tokenizer_path=sys.argv[1])
collate = TextCollator.Config().build(
    context=DatasetBuildContext(
        tokenizer=tokenizer, max_context_length=16, num_tokens_per_microbatch=64, read_options=None
    )
)

def build(source, dp_ranks, **options):
    config = ShardpipesLoader.Config(sources={"a": source}, weights={"a": 1}, workers=1, **options)
    return config.build(
        dp_world_size=2 if dp_ranks else 1, dp_rank=dist.get_rank() if dp_ranks else 0, dp_ranks=dp_ranks,
        tokenizer=tokenizer, max_context_length=16, num_tokens_per_microbatch=64, vision_processor=None,
    )

def inputs(batches):
    return [batch.to_input_dict("cpu")["input"].tolist() for batch in itertools.islice(batches, 3)]

def of_ranks(value):
    dist.all_gather_object(found := [None, None], value)
    return found

first, resumed = build("corpus", [0, 1]), build("corpus", [0, 1])
batch = next(batches := iter(first))
theirs = collate([TextSequence(input_ids=batch.input, labels=batch.labels, positions=batch.positions)])
for name in "input", "labels", "positions", "padding_mask", "loss_token_counts", "routing_token_counts":
    torch.testing.assert_close(getattr(batch, name), getattr(theirs, name))
goes_on = batch.positions[1:] > 0
assert batch.labels[:-1].equal(batch.input[1:].where(goes_on, -100))
dcp.save({"dataloader": first}, checkpoint_id="saved")
dcp.load({"dataloader": resumed}, checkpoint_id="saved")
assert (later := inputs(batches)) == inputs(resumed)
assert (both := of_ranks(later))[0] != both[1]
sharing_a_model = build("out", None)
assert (both := of_ranks(inputs(sharing_a_model)))[0] == both[1]
for loader in first, resumed, sharing_a_model:
    loader.close()
dist.destroy_process_group()
"""
    tokenize(corpus, model)
    (tmp_path / "job.py").write_text(script)
    path = os.pathsep.join([pretrainers(), str(ROOT / "docs" / "examples")])
    result = torchrun(2, tmp_path / "job.py", model, path=path, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
