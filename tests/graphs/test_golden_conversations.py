"""Runs of `conversations` that release 0.2.0 has saved. That release wrote the file by running this one."""

import json
import tempfile
from itertools import islice
from pathlib import Path

import pytest

import chat_models
import shardpipes as sp
from chat_data import FULL, TOKENIZER, TOOLS, answer, call, jsonl, result, user
from support import ROOT, noise_image

GOLDEN = ROOT / "tests" / "golden" / "conversations-v2.json"


def with_arguments_quoted(row):
    """The changelog's step for a stored run. That release wrote arguments that were text as a JSON string."""
    function = row["messages"][-3]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    return row


def pipe_for(name, folder, is_upgraded=False):
    rows = [{"messages": chat, "system": "rules"} for chat in chat_models.chats(14)]
    tokenizer, options = TOKENIZER, {"chat_template": FULL}
    if name in ("tools", "arguments as text"):
        for n, row in enumerate(rows):
            row["messages"] += [
                user("q"),
                call({"n": n} if name == "tools" else json.dumps({"n": n})),
                result("r" * n),
                answer("a", reasoning_content="why"),
            ]
            row["tools"] = [{"function": {"name": TOOLS[0]["function"]["name"]}}]
    if name == "no end token":  # the changelog's step is to mark the answers
        answer_text = (
            "{% generation %}{{ m.content }}{% endgeneration %}" if is_upgraded else "{{ m.content }}"
        )
        options["chat_template"] = (
            "{% for m in messages %}<s>{{ m.role }}:{% if m.role == 'assistant' %}"
            + answer_text
            + "{% else %}{{ m.content }}{% endif %}{% endfor %}"
        )
    if name == "images":
        tokenizer, options = chat_models.processor(), {}
        for n, row in enumerate(rows):
            noise_image(n).save(folder / f"{n}.png")
            row["images"] = [f"{n}.png"] * (n % 3)
    source = jsonl(folder, rows)
    if is_upgraded and name == "arguments as text":
        source = sp.graph("samples", source).map(with_arguments_quoted)
    return sp.graph("conversations", source, tokenizer=tokenizer, length=400, batch_size=1, **options)


def texts(batches, name):
    tokenizer = chat_models.tokenizer() if name == "images" else TOKENIZER
    return [tokenizer.decode(batch["input_ids"][batch["document_ids"] > 0]) for batch in batches]


NAMES = "plain", "tools", "arguments as text", "images", "no end token"


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_finishes_its_epoch_with_the_rows_that_it_had_left(name, tmp_path):
    stored, loader = json.loads(GOLDEN.read_text())[name], sp.DataLoader2(pipe_for(name, tmp_path, True))
    loader.load_state_dict(stored["state"])
    assert texts(loader, name) == stored["rest"] != []


@pytest.mark.parametrize("name", ["arguments as text", "no end token"])
def test_a_stored_run_whose_rows_now_have_other_tokens_is_never_continued_wrongly(name, tmp_path):
    loader = sp.DataLoader2(pipe_for(name, tmp_path))
    loader.load_state_dict(json.loads(GOLDEN.read_text())[name]["state"])
    with pytest.raises(sp.StateError, match="measures items differently"):
        list(loader)


if __name__ == "__main__":
    runs = {}
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            loader = sp.DataLoader2(pipe_for(name, Path(folder)), seed=3)
            list(islice(batches := iter(loader), 1))
            runs[name] = {"state": loader.state_dict(), "rest": texts(batches, name)}
    GOLDEN.write_text(json.dumps(runs, indent=1) + "\n")
