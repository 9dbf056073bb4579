"""The layouts in which people have conversations. What is not understood or not written is an error."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from chat_data import PLAIN, TOKENIZER, TOOLS, WEATHER, answer, call, learnt, result, user, written
from support import write_tar

OSLO = {"city": "Oslo"}
QUESTION, REPLY = user("q"), answer("a")
SYSTEM = {"role": "system", "content": "rules"}


def parts(*values):
    return [{"type": kind, name: text} for kind, name, text in values]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, QUESTION, REPLY], "id": 7, "source": "web", "audios": [], "video": None},
        {"messages": json.dumps([QUESTION, REPLY]), "system": "rules"},
        {"messages": [json.dumps(one) for one in (SYSTEM, QUESTION, REPLY)], "system": "rules"},
        {
            "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}],
            "system": "rules",
        },
        {"messages": [SYSTEM, user(parts(("text", "text", "q"))), answer(parts(("text", "value", "a")))]},
        {"messages": [SYSTEM, user("q", name="Ann", weight=0), answer("a", tool_calls=[], refusal=None)]},
        {"messages": [SYSTEM, QUESTION, answer(None, refusal="a")]},
        {"instruction": "q", "input": "", "output": "a", "system": "rules", "history": []},
        {"instruction": "q", "context": "", "response": "a", "system_prompt": "rules"},
        {"prompt": "q", "completion": "a", "system": "rules"},
        {"messages": [QUESTION], "response": "a", "system_prompt": "rules", "reasoning": "off"},
        {"messages": [SYSTEM, QUESTION, REPLY], "prompt": "q", "response": "a", "label": 0},
        {"prompt": json.dumps([SYSTEM, QUESTION]), "completion": json.dumps([REPLY])},
        {"prompt": [SYSTEM, QUESTION], "completion": [REPLY], "label": True},
    ],
)
def test_every_layout_gives_the_same_conversation(row):
    assert written(row) == ("<s>system:rules<e><s>user:q<e><s>assistant:a<e>", ["a<e>"])


def test_alpacas_input_and_history_and_the_answers_within_a_prompt():
    row = {"instruction": "Add.", "input": "2 and 2", "output": 4, "history": [["q", "a"]]}
    text = "<s>user:q<e><s>assistant:a<e><s>user:Add.\n2 and 2<e><s>assistant:4<e>"
    assert written(row) == (text, ["a<e>", "4<e>"])
    assert learnt({"prompt": [QUESTION, REPLY, QUESTION], "completion": [answer("b")]}) == ["b<e>"]


@pytest.mark.parametrize(
    "calling",
    [
        call(OSLO),
        call(json.dumps(OSLO), None),
        answer(None, tool_calls=[{"name": "weather", "arguments": OSLO}]),
        answer("", tool_calls=json.dumps(call(OSLO)["tool_calls"])),
        answer(None, function_call={"name": "weather", "arguments": json.dumps(OSLO)}),
        {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": OSLO})},
    ],
)
@pytest.mark.parametrize("outcome", [result('{"c": -7}'), {"from": "observation", "value": {"c": -7}}])
def test_every_way_to_write_a_call_gives_the_same(calling, outcome):
    text, answers = written({"messages": [QUESTION, calling, outcome, REPLY], "tools": json.dumps(TOOLS)})
    assert answers == ['weather{"city": "Oslo"}<e>', "a<e>"]
    assert text.startswith(json.dumps(TOOLS))
    assert '<s>tool:{"c": -7}<e>' in text


@pytest.mark.parametrize("arguments", [OSLO, '{"city": "Oslo"}'])
@pytest.mark.parametrize("writing", ["'' + c.function.arguments", "c.function.arguments"])
def test_a_template_that_takes_arguments_as_text_gets_json(arguments, writing):
    template = (
        "{% for t in tools %}{{ t.function.name }}{% endfor %}{% for m in messages %}<s>{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ " + writing + " }}{% endfor %}<e>{% endfor %}"
    )
    row = {"messages": [QUESTION, call(arguments)], "functions": [WEATHER]}
    assert learnt(row, chat_template=template) == ['weather{"city": "Oslo"}<e>']


@pytest.mark.parametrize(
    "row",
    [
        *(
            [QUESTION, answer("a", **{name: "why"})]
            for name in ("reasoning_content", "thinking", "reasoning")
        ),
        [QUESTION, answer(parts(("thinking", "thinking", "why"), ("text", "text", "a")))],
        {"prompt": "q", "completion": "a", "reasoning": "why"},
    ],
)
def test_reasoning_is_learnt_under_any_name(row):
    assert learnt(row) == ["(why)a<e>"]


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"train": False}, {"loss_mask": 0.0}, {"masked": True}]
)
@pytest.mark.parametrize("has_marks", [False, True])
def test_an_answer_that_is_marked_so_has_no_loss(mark, has_marks):
    template = PLAIN.replace(
        "{{ m.content }}<e>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<e>{% endgeneration %}"
        "{% else %}{{ m.content }}<e>{% endif %}",
    )
    chat = [QUESTION, answer("b"), answer("bad", **mark), QUESTION, answer("a", weight=1, masked=False)]
    assert learnt(chat, chat_template=template if has_marks else PLAIN) == ["b<e>", "a<e>"]


def test_results_come_in_the_order_of_their_calls():
    both = answer("", tool_calls=[call(OSLO, number=n)["tool_calls"][0] for n in (1, 2)])
    assert "tool:one<e><s>tool:two" in written([QUESTION, both, result("two", 2), result("one", 1), REPLY])[0]


def test_a_rows_variables_come_ahead_of_the_graphs():
    options = {"chat_template": "{{ one }}{{ two }}" + PLAIN, "chat_template_kwargs": {"one": 1, "two": 2}}
    for variables in ({"two": 3}, '{"two": 3}'):
        text, _ = written({"messages": [QUESTION, REPLY], "chat_template_kwargs": variables}, **options)
        assert text.startswith("13<s>")


def test_a_field_is_accepted_if_the_template_reads_it_or_the_user_ignores_it():
    chat = [QUESTION, answer("a", tool_plan="plan")]
    template = PLAIN.replace("{{ m.content }}", "{{ m.tool_plan }}{{ m.content }}")
    assert learnt(chat, chat_template=template) == ["plana<e>"]
    row = {"messages": chat, "audio": "a.wav", "tools": TOOLS}
    assert learnt(row, chat_template=PLAIN, ignore_fields=["tool_plan", "audio", "tools"]) == ["a<e>"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ([{"role": "user", "text": "q"}, REPLY], "no \"content\". Its fields are .*'text'"),
        ([QUESTION, answer(None)], 'no "content"'),
        ([QUESTION, answer("a", learn=False, score=3)], r"ignore_fields=\['learn', 'score'\]"),
        ([user("q", tool_calls=[WEATHER]), REPLY], "'tool_calls'"),
        ([QUESTION, answer("a", weight=0.5)], "'weight' must be 0, 1"),
        ([QUESTION, answer("a", loss="no")], "'loss' must be 0, 1"),
        ([QUESTION, answer("a", weight=0)], "no answer"),
        ([QUESTION, answer("a", thinking="one", reasoning="other")], "reasoning must be one text"),
        ([QUESTION, answer({"age": 7})], '"content" of a message must be text'),
        ([user([{"type": "text", "body": "q"}]), REPLY], "needs a \"text\".*'body'"),
        ([user([{"type": "text", "text": "q", "loss": 0}]), REPLY], "'loss'"),
        ([user([{"type": "input_audio"}]), REPLY], "'input_audio'"),
        ([QUESTION, answer([{"type": "image"}])], "'assistant' has a part of the type 'image'"),
        ([user([{"type": "image"}]), REPLY], "the sample has images"),
        ([QUESTION, call("{city: Oslo")], "call of 'weather' are not JSON"),
        ([QUESTION, answer("", tool_calls=[{"arguments": OSLO}])], 'needs a "name"'),
        ([QUESTION, answer("", tool_calls="weather()")], "'tool_calls' holds text that is not JSON"),
        ({"messages": [QUESTION, REPLY], "audios": ["a.wav"]}, "'audios' is audio or video"),
        ({"messages": [QUESTION, REPLY], "video": "a.mp4"}, "'video' is audio or video"),
        ({"messages": [SYSTEM, QUESTION, REPLY], "system": "others"}, "'system' is not its first message"),
        ({"messages": [QUESTION, REPLY], "kto_tag": False}, "'kto_tag' marks the answer as a bad one"),
        ({"messages": [QUESTION, REPLY], "weight": 0}, "'weight' marks the answer as a bad one"),
        ({"messages": [QUESTION, REPLY], "reasoning": "why"}, "'reasoning' belongs to none of its messages"),
        ({"messages": [QUESTION, REPLY], "image_url": "a.png"}, "the sample has images"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, 'for the graph "preferences"'),
        ({"prompt": "q", "completion": "a", "label": False}, "'label' marks the answer as a bad one"),
        ({"instruction": "q", "output": "a", "history": ["q", "a"]}, '"history" must be pairs'),
    ],
)
def test_what_is_not_understood_is_named(row, words):
    with pytest.raises(sp.SampleError, match=words):
        written(row)


@pytest.mark.parametrize(
    ("row", "template", "words"),
    [
        ([QUESTION, call(OSLO), result("cold"), REPLY], PLAIN, "tool call of message 1"),
        ([QUESTION, answer("a", thinking="why")], PLAIN, "reasoning of message 1"),
        (
            [QUESTION, answer("<think>why</think>a")],
            PLAIN.replace("m.content", "m.content.split('</think>')[-1]"),
            "reasoning of message 1",
        ),
        (
            [SYSTEM, QUESTION, REPLY],
            PLAIN.replace("messages", "messages[1:]"),
            "message 0, of the role 'system'",
        ),
        (
            [QUESTION, answer("one. two")],
            PLAIN.replace("m.content", "m.content.split('.')[0]"),
            "of message 1",
        ),
        ({"messages": [QUESTION, REPLY], "tools": TOOLS}, PLAIN, "row's tools"),
        ({"messages": [QUESTION, REPLY], "documents": [{"text": "t"}]}, PLAIN, "row's documents"),
    ],
)
def test_what_the_template_leaves_out_is_named(row, template, words):
    with pytest.raises(sp.SampleError, match=f"leaves out the .*{words}"):
        written(row, chat_template=template)


def test_a_template_may_leave_out_the_reasoning_of_earlier_turns():
    chat = [QUESTION, answer("b", thinking="why"), QUESTION, REPLY]
    assert learnt(chat, chat_template=PLAIN) == ["b<e>", "a<e>"]


def test_parquets_json_type_keeps_its_own_nulls_and_a_tars_sound_is_not_passed_over(tmp_path):
    texts = pa.array([[json.dumps(one) for one in (QUESTION, call('{"city": null}'))]])
    column = pa.ListArray.from_arrays(texts.offsets, pa.ExtensionArray.from_storage(pa.json_(), texts.values))
    pq.write_table(pa.table({"messages": column}), tmp_path / "a.parquet")
    [batch] = sp.graph("conversations", tmp_path / "a.parquet", tokenizer=TOKENIZER)
    assert TOKENIZER.decode(batch["labels"][batch["labels"] != -100]) == 'weather{"city": null}<e>'
    write_tar(tmp_path / "a.tar", [("0.json", json.dumps([QUESTION, REPLY]).encode()), ("0.flac", b"sound")])
    with pytest.raises(sp.SampleError, match="'flac' is audio or video"):
        list(sp.graph("conversations", tmp_path / "a.tar", tokenizer=TOKENIZER))
