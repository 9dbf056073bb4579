"""The graph `preferences`."""

import pytest
import torch

import chat_models
import shardpipes as sp
from chat_data import TOKENIZER, answer, call, jsonl, result, stretches, user
from support import noise_image

EARLIER = [user("hi"), answer("hello")]
GOOD, BAD = answer("good"), answer("bad")


def graph(urls, tokenizer=TOKENIZER, **options):
    return sp.graph("preferences", urls, tokenizer=tokenizer, **{"train": False} | options)


def sides(batch):
    """Each row's text, and the stretches of its completion."""
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["completion_mask"], strict=True)
    return [(TOKENIZER.decode(ids[real > 0]), stretches(TOKENIZER, ids, mask)) for ids, real, mask in rows]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [*EARLIER, user("q")], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [*EARLIER, user("q"), GOOD], "rejected": [*EARLIER, user("q"), BAD]},
        {"prompt": "q", "chosen": [*EARLIER, user("q"), GOOD], "rejected": [*EARLIER, user("q"), BAD]},
        {"conversations": [*EARLIER, user("q")], "chosen": {"from": "gpt", "value": "good"}, "rejected": BAD},
        {"messages": [*EARLIER, user("q")], "chosen": GOOD, "rejected": BAD},
        {"instruction": "q", "history": [["hi", "hello"]], "chosen": "good", "rejected": "bad"},
        {"question": "q", "history": [["hi", "hello"]], "chosen": "good", "rejected": "bad"},
        {
            "input": {"messages": [*EARLIER, user("q")]},
            "preferred_output": [GOOD],
            "non_preferred_output": [BAD],
        },
    ],
)
def test_every_layout_gives_the_same_pair(tmp_path, row):
    [batch] = graph(jsonl(tmp_path, [row]))
    prompt = "<s>user:hi<e><s>assistant:hello<e><s>user:q<e><s>assistant:"
    assert sides(batch) == [(f"{prompt}{text}<e>", [f"{text}<e>"]) for text in ("good", "bad")]


def test_a_batch_is_that_of_trls_own_collator(tmp_path):
    from trl.trainer.dpo_trainer import DataCollatorForPreference

    rows = [{"prompt": "q" * n, "chosen": "a" * (5 - n), "rejected": "b" * n} for n in range(1, 4)]
    examples = [
        {
            "prompt_ids": TOKENIZER.encode(f"<s>user:{row['prompt']}<e><s>assistant:"),
            **{f"{side}_ids": TOKENIZER.encode(row[side] + "<e>") for side in ("chosen", "rejected")},
        }
        for row in rows
    ]
    [batch] = graph(jsonl(tmp_path, rows))
    sp.testing.assert_same(batch, DataCollatorForPreference(TOKENIZER.pad_token_id)(examples))


def test_a_tools_result_is_no_part_of_a_completion(tmp_path):
    row = {"prompt": "q", "chosen": [call({}), result("cold"), GOOD], "rejected": [BAD]}
    [batch] = graph(jsonl(tmp_path, [row]))
    assert [completion for _, completion in sides(batch)] == [["weather{}<e>", "good<e>"], ["bad<e>"]]


def test_both_sides_have_the_images_and_a_mixture_resumes(tmp_path):
    processor, _ = chat_models.qwen2_vl()
    for n in range(5):
        noise_image(n).resize((16 + 8 * n, 16)).save(tmp_path / f"{n}.png")
    rows = [
        {"prompt": f"q{n}", "chosen": "good", "rejected": "bad", "images": [f"{n}.png"]} for n in range(5)
    ]
    batch = next(iter(graph(path := jsonl(tmp_path, rows), processor, batch_size=2)))
    assert batch["image_grid_thw"][:, 2].tolist() == [4, 6, 4, 6]
    assert batch["mm_token_type_ids"].sum(1).tolist() == [4, 6, 4, 6]
    assert torch.equal(*batch["pixel_values"].chunk(2))
    mixture = graph([path, path], processor, weights=[2, 1], train=True, batch_size=2)
    sp.testing.assert_resumable(mixture.header(4), epochs=1)


def test_a_pair_is_dropped_whole_if_either_side_is_too_long(tmp_path):
    rows = [{"prompt": "q", "chosen": "good", "rejected": "bad" * n} for n in (1, 20)]
    assert [
        len(batch["input_ids"]) for batch in graph(jsonl(tmp_path, rows), length=40, overlong="drop")
    ] == [2]
    [batch] = graph(jsonl(tmp_path, rows), length=40, overlong="truncate")
    assert batch["attention_mask"].sum(1).tolist() == [24, 24, 23, 40]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "q", "chosen": "a"}, 'needs the fields "chosen" and "rejected"'),
        (
            {"prompt": "other", "chosen": [user("q"), GOOD], "rejected": [user("q"), BAD]},
            "is not what its chosen",
        ),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "reasoning": "why"}, "'reasoning' belongs to none"),
        ({"chosen": "a", "rejected": "b"}, 'no "prompt"'),
        ({"chosen": [user("one"), GOOD], "rejected": [user("other"), BAD]}, "the same up to an answer"),
        ({"messages": EARLIER, "chosen": "a", "rejected": "b"}, "prompt ends in an answer"),
    ],
)
def test_a_row_that_is_no_pair_is_named(tmp_path, row, words):
    with pytest.raises(sp.SampleError, match=f"key 'chats/0'.*{words}"):
        list(graph(jsonl(tmp_path, [row])))
