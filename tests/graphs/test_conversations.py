"""The graph `conversations`."""

import json

import pytest
import torch

import chat_models
import shardpipes as sp
from chat_models import IMAGE_TOKENS, chats
from row_files import file_bytes, parquet_bytes
from support import encoded, epochs, loader, noise_image, write_tar

TOKENIZER, PROCESSOR = chat_models.tokenizer(), chat_models.processor()


def jsonl(folder, rows):
    (folder / "chats.jsonl").write_bytes(file_bytes("jsonl", rows))
    return folder / "chats.jsonl"


def graph(urls, tokenizer=TOKENIZER, **options):
    return sp.graph("conversations", urls, tokenizer=tokenizer, **{"length": 128, "batch_size": 2} | options)


def unpacked(batches):
    """Each conversation's tokens, labels and images."""
    found = []
    for batch in batches:
        sizes, images = batch["cu_seqlens"].diff().tolist(), list(batch.get("pixel_values", []))
        parts = (
            batch[name].flatten().split(sizes)
            for name in ("input_ids", "labels", "position_ids", "document_ids")
        )
        for tokens, labels, positions, documents in zip(*parts, strict=True):
            if documents[0]:
                assert positions.tolist() == list(range(len(tokens)))
                count = int((tokens == 3).sum()) // IMAGE_TOKENS
                found.append((tokens, labels, [images.pop(0) for _ in range(count)]))
        assert not images
    return sorted(found, key=lambda one: one[0].tolist())


def learnt(batches):
    return sorted(TOKENIZER.decode(labels[labels != -100]) for _, labels, _ in unpacked(batches))


TEMPLATES = {
    "ChatML": (chat_models.CHAT_ML, "{}<|im_end|>"),
    "a space ahead of the answer, and a trimmed one": (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
        "else ' ' + m.content | trim + ' <|im_end|>' }}{% endfor %}",
        " {} <|im_end|>",
    ),
    "the last turn written in another way": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content }}<|im_end|>{{ '\n' if loop.last }}{% endfor %}<pad>",
        "{}<|im_end|>",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_conversations_are_whole_and_the_loss_is_on_the_answers_alone(tmp_path, name):
    template, answer = TEMPLATES[name]
    batches = list(
        graph(jsonl(tmp_path, [{"messages": chat} for chat in chats(20)]), chat_template=template, length=256)
    )
    rendered = [
        TOKENIZER.apply_chat_template(chat, chat_template=template, return_dict=False) for chat in chats(20)
    ]
    assert [tokens.tolist() for tokens, _, _ in unpacked(batches)] == sorted(rendered)
    assert learnt(batches) == sorted(
        "".join(answer.format(turn["content"]) for turn in chat[1::2]) for chat in chats(20)
    )
    assert sum(len(batch["input_ids"]) for batch in batches) <= sum(map(len, rendered)) // 256 + 2


def test_a_question_that_repeats_the_answer_and_a_call_of_a_tool(tmp_path):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{{ m.tool_calls[0].function | tojson if m.tool_calls }}<|im_end|>{% endfor %}"
    )
    chat = [
        {"role": "user", "content": "yes"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]},
        {"role": "tool", "content": "yes"},
        {"role": "assistant", "content": "yes"},
    ]
    batches = list(
        graph(jsonl(tmp_path, [{"messages": chat, "tools": [{"name": "f"}]}]), chat_template=template)
    )
    assert learnt(batches) == ['{"name": "f", "arguments": {}}<|im_end|>yes<|im_end|>']
    assert TOKENIZER.decode(batches[0]["input_ids"][0]).startswith('[{"name": "f"}]user')


THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think></think>' if m.role == 'assistant' and '<think>' not in m.content }}{{ m.content }}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def test_an_answer_is_learnt_from_where_the_prompt_for_it_ends(tmp_path):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>t</think>a"}]
    assert learnt(graph(jsonl(tmp_path, [{"messages": chat}]), chat_template=THINKING)) == [
        "<think>t</think>a<|im_end|>"
    ]


def test_the_conventions_of_published_chats(tmp_path):
    turns = [("Human", "q", 1), ("chatgpt", "bad", 0), ("human", "q", 1), ("model", "good", 1)]
    chat = json.dumps([{"from": role, "value": text, "weight": weight} for role, text, weight in turns])
    TOKENIZER.save_pretrained(tmp_path / "model")
    [batch] = graph(jsonl(tmp_path, [{"conversations": chat, "system": "rules"}]), str(tmp_path / "model"))
    assert learnt([batch]) == ["good<|im_end|>"]
    assert TOKENIZER.decode(batch["input_ids"][0]).startswith(
        "<|im_start|>system\nrules<|im_end|>\n<|im_start|>user"
    )


def test_the_nulls_that_parquet_fills_in_are_not_learnt(tmp_path):
    calls = [{"x": 1}, {"y": 2}]
    rows = [
        {
            "messages": [
                {"role": "user", "content": "q"},
                {"role": "assistant", "tool_calls": [{"name": "f", "arguments": call}]},
            ]
        }
        for call in calls
    ]
    (tmp_path / "a.parquet").write_bytes(parquet_bytes(rows))
    template = (
        "{% for m in messages %}{{ m.content or m.tool_calls[0].function | tojson }}<|im_end|>{% endfor %}"
    )
    assert learnt(graph(tmp_path, chat_template=template)) == [
        json.dumps({"name": "f", "arguments": call}) + "<|im_end|>" for call in calls
    ]


def llava_rows(count):
    """Every third one has no image."""
    return [
        {
            "conversations": [
                {"from": "human", "value": "<image>\n" * bool(n % 3) + f"question {n}"},
                {"from": "gpt", "value": f"answer {n}"},
            ]
        }
        | ({"image": f"photos/{n}.png"} if n % 3 else {})
        for n in range(count)
    ]


@pytest.fixture
def llava(tmp_path):
    (tmp_path / "photos").mkdir()
    for n in range(12):
        noise_image(n).save(tmp_path / f"photos/{n}.png")
    (tmp_path / "llava.json").write_text(json.dumps(llava_rows(12), indent=2))
    return tmp_path / "llava.json"


def test_llavas_own_layout_gives_what_the_processor_gives(llava):
    expected = []
    for n, row in enumerate(llava_rows(12)):
        text = "USER: {} ASSISTANT: {}<|im_end|>".format(*(turn["value"] for turn in row["conversations"]))
        inputs = PROCESSOR(text=text, images=noise_image(n) if n % 3 else None, return_tensors="pt")
        expected.append((inputs["input_ids"][0], list(inputs.get("pixel_values", []))))
    pipe = graph(llava, PROCESSOR)
    [batches] = epochs(pipe, 1, workers=2)
    found = [(tokens, images) for tokens, _, images in unpacked(batches)]
    sp.testing.assert_same(found, sorted(expected, key=lambda one: one[0].tolist()))
    assert learnt(batches) == sorted(f" answer {n}<|im_end|>" for n in range(12))
    sp.testing.assert_resumable(pipe, epochs=1)


def test_images_may_also_lie_in_tars_in_parquet_files_or_in_a_store(llava, tmp_path, s3):
    rows, pictures = llava_rows(12), [encoded(noise_image(n), "PNG") for n in range(12)]
    members = [(f"{n}.json", json.dumps(row).encode()) for n, row in enumerate(rows)]
    write_tar(tmp_path / "0.tar", members + [(f"{n}.png", pictures[n]) for n in range(12) if n % 3])
    in_parts = [
        {
            "messages": [
                {
                    "role": "user",
                    "content": [{"type": "image"}] * bool(n % 3)
                    + [{"type": "text", "text": f"question {n}"}],
                },
                {"role": "assistant", "content": [{"type": "text", "text": f"answer {n}"}]},
            ],
            "images": [{"bytes": pictures[n], "path": None}] * bool(n % 3),
        }
        for n in range(12)
    ]
    (tmp_path / "0.parquet").write_bytes(parquet_bytes(in_parts))
    expected, remote = unpacked(graph(llava, PROCESSOR)), s3.upload(tmp_path)
    for urls, options in [
        (tmp_path / "0.tar", {}),
        (tmp_path / "0.parquet", {}),
        (f"{remote}/llava.json", {}),
        (llava, {"image_folder": remote}),
    ]:
        sp.testing.assert_same(unpacked(graph(urls, PROCESSOR, **options)), expected)


def test_a_tokenizer_with_a_transform_and_a_bad_image_that_takes_no_other_with_it(llava):
    (llava.parent / "photos/4.png").write_bytes(b"broken")
    options = {"image_tokens": IMAGE_TOKENS, "transform": lambda image: torch.tensor(image.size)}
    with pytest.raises(sp.SampleError, match="key 'llava/4'"):
        list(graph(llava, **options))
    with loader(graph(llava, on_error="skip", **options)) as skipping:
        batches = list(skipping)
        assert sum(skipping.stats()["skipped"].values()) == 1
    assert learnt(batches) == sorted(f"answer {n}<|im_end|>" for n in range(12) if n != 4)
    assert [image.tolist() for _, _, images in unpacked(batches) for image in images] == [[40, 30]] * 7


def test_an_image_store_that_fails_is_never_skipped(llava, web):
    web.fault = lambda request: 503
    with pytest.raises(sp.ShardError, match=r"its image .* cannot be read"):
        list(graph(llava, PROCESSOR, image_folder=web.url, on_error="skip"))


def test_a_conversation_that_is_longer_than_a_row(tmp_path):
    path = jsonl(tmp_path, [{"messages": chat} for chat in chats(3)])
    short, *longer = sorted((tokens.tolist() for tokens, _, _ in unpacked(graph(path))), key=len)
    with pytest.raises(
        sp.SampleError, match=r"key 'chats/[12]'.*a row holds 40. Raise length, or set overlong"
    ):
        list(graph(path, length=40, on_error="skip"))
    with loader(graph(path, length=40, overlong="drop")) as dropping:
        assert [tokens.tolist() for tokens, _, _ in unpacked(dropping)] == [short]
        assert sum(dropping.stats()["skipped"].values()) == 2
    cut = [tokens.tolist() for tokens, _, _ in unpacked(graph(path, length=40, overlong="truncate"))]
    assert cut == sorted(tokens[:40] for tokens in (short, *longer))


def test_truncation_keeps_an_image_whole_or_drops_it(llava):
    turns = [*llava_rows(2)[1]["conversations"]] * 2
    path = jsonl(llava.parent, [{"conversations": turns, "image": ["photos/1.png", "photos/2.png"]}])
    [(whole, _, _)] = unpacked(graph(path, PROCESSOR))
    second = int((whole == 3).nonzero()[IMAGE_TOKENS])
    [(tokens, _, images)] = unpacked(graph(path, PROCESSOR, length=second + 2, overlong="truncate"))
    assert (tokens.tolist(), len(images)) == (whole[:second].tolist(), 1)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"text": "a"}, r"no messages under messages or conversations. Its fields are .*'text'"),
        ({"messages": "a"}, "must be a list of messages"),
        ({"messages": [{"speaker": "a"}]}, 'needs "role" and "content"'),
        ({"messages": [{"role": "teacher", "content": "a"}]}, "whether to learn from the role 'teacher'"),
        ({"messages": chats(1)[0][:1]}, "no answer"),
        (llava_rows(2)[1] | {"image": None}, r"0 image\(s\), and 1 place"),
        (llava_rows(2)[1] | {"image": "../secret.png"}, "within image_folder"),
        (llava_rows(2)[1] | {"image": "http://127.0.0.1/a.png"}, "within image_folder"),
        (llava_rows(2)[1] | {"image": "missing.png"}, "missing.png"),
    ],
)
def test_a_sample_that_is_no_conversation_is_named(tmp_path, row, words):
    with pytest.raises(sp.SampleError, match=f"key 'chats/0'.*{words}"):
        list(graph(jsonl(tmp_path, [row]), PROCESSOR))


def test_images_are_never_left_out_in_silence_and_wrong_options_are_refused(llava):
    with pytest.raises(sp.SampleError, match="the sample has images"):
        list(graph(llava))
    for options, words in [
        ({"tokenizer": str.encode}, "fast tokenizer"),
        ({"tokenizer": chat_models.tokenizer(None)}, "no chat template"),
        ({"image_tokens": 4}, "both image_tokens and transform"),
        ({"image_tokens": 4, "transform": id, "image_token": "<img>"}, "not one token"),
        ({"chat_template": "chat.jinja"}, "not a name or a path"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "no variable 'enable_thinkng'"),
        ({"date": "today"}, "date must be"),
        ({"overlong": "split"}, "overlong must be"),
    ]:
        with pytest.raises(sp.GraphError, match=words):
            graph(llava, **options)


def test_it_takes_a_filtered_pipe_of_samples_and_turns_inside_json(tmp_path):
    expected = learnt(graph(jsonl(tmp_path, [{"messages": chat} for chat in chats(6)[::2]])))
    nested = jsonl(
        tmp_path, [{"keep": n % 2 == 0, "data": {"turns": chat}} for n, chat in enumerate(chats(6))]
    )
    kept = sp.graph("samples", nested).filter(lambda row: row["keep"])
    assert learnt(graph(kept, messages_field="data.turns")) == expected != []


def test_without_packing_a_row_has_one_conversation_and_the_pipe_has_a_length(tmp_path):
    path = jsonl(tmp_path, [{"messages": chat} for chat in chats(5)])
    pipe = graph(sp.list_shards(path, index=True), packing=False, train=False)
    expected = [TOKENIZER.apply_chat_template(chat, return_dict=False) for chat in chats(5)]
    assert len(pipe) == 3
    for batch, rows in zip(pipe, (expected[:2], expected[2:4], expected[4:]), strict=True):
        padded = TOKENIZER.pad({"input_ids": rows}, return_tensors="pt")
        assert torch.equal(batch["input_ids"], padded["input_ids"])
        assert torch.equal(batch["attention_mask"], padded["attention_mask"])
        assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()


@pytest.mark.parametrize("packing", [True, False])
def test_weights_are_shares_of_the_tokens_with_images_too(llava, packing):
    long = [{"role": "user", "content": "question " * 9}, {"role": "assistant", "content": "long"}]
    sources = {"pictures": llava, "long": jsonl(llava.parent, [{"messages": long}] * 3)}
    pipe = graph(sources, PROCESSOR, weights={"pictures": 1, "long": 3}, packing=packing, length=160)
    tokens = {True: 0, False: 0}
    for batch in pipe.header(40):
        assert (batch["input_ids"] == 3).sum() == IMAGE_TOKENS * len(batch.get("pixel_values", ()))
        for ids, documents in zip(batch["input_ids"], batch["document_ids"], strict=True):
            tokens["long" in TOKENIZER.decode(ids)] += int((documents > 0).sum())
    assert tokens[True] / tokens[False] == pytest.approx(3, rel=0.1)
    sp.testing.assert_resumable(pipe.header(6), epochs=1)
