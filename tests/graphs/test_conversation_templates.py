"""Labels under published chat templates, which are read from the installed TRL."""

import re

import numpy as np
import pytest
import tokenizers
import transformers

import chat_models
import shardpipes as sp
from chat_data import PLAIN, TOKENIZER, TOOLS, answer, call, learnt, result, stretches, user, written

TRAINING = sorted(path.stem for path in chat_models.TRL_TEMPLATES.glob("*_training.jinja"))
SPECIAL = re.compile(
    r"<\|\w+\|?>|<\w+\|>|<｜[^｜]*｜>|</?s>|<\w+_of_\w+>|</?(?:assistant|user)>"
    r"|\[/?(?:INST|TOOL_\w+|SYSTEM_PROMPT|AVAILABLE_TOOLS|ARGS)\]"
)


def thought(text):
    return dict.fromkeys(["reasoning_content", "thinking", "reasoning"], text)


def weather_in(city, number):
    return [user(f"{city}?"), call({"city": city}, number=number), result("-7 C", number), answer("Cold.")]


ROWS = {
    "plain": {"messages": [user("Hi?"), answer("Hello.")]},
    "turns": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *(user("One?"), answer("Un."), user("Two? "), answer("Deux."), user("Three?"), answer("Trois.")),
        ]
    },
    "tools": {"messages": weather_in("Oslo", 1) + weather_in("Bergen", 2), "tools": TOOLS},
    "reasoning": {
        "messages": [
            user("2+2?"),
            answer("4", **thought("Twos.")),
            user("6x7?"),
            answer("42", **thought("Sixes.")),
        ]
    },
}
NEEDED = {"plain": "", "turns": "Be brief.", "tools": "Bergen(?!\\?)", "reasoning": "Sixes."}
"""What TRL's own text must lack if we refuse a conversation."""
DIFFERENCES = {
    # The generation prompt has opened the thought, so the model does not generate this.
    "nemotron_3": {"<think>"},
    "gemma4_v10": {"<|channel>thought"},
    # The model has stopped by then.
    "phi[34]": {"<eos>"},
    # This follows the generation prompt.
    "deepseekv4": {"</think>"},
    "diffusion_gemma": {"<|turn>model"},
    # These templates write the reasoning, but by default prompt for none, and so do not mark it.
    "laguna(_v2)?_training": {"<think>\nTwos.\n</think>", "<think>\nSixes.\n</think>"},
    "minicpmv4|qwen3_5_nothink": {"Twos.\n</think>", "Sixes.\n</think>"},
}
"""Where our own labels differ from the marks of a template, apart from the spaces around an answer."""


def tokenizer_for(name):
    source = chat_models.trl_template(name)
    special = {*SPECIAL.findall(source), "<|user|>", "<|assistant|>", "<|system|>"}
    return chat_models.byte_tokenizer(sorted(special), source)


def without_marks(source):
    source = re.sub(r"(\{%[-+]?\s*)endgeneration", r"\1endif", source)
    return re.sub(r"(\{%[-+]?\s*)generation", r"\1if true", source)


def as_trl_has_it(tokenizer, name, row):
    """The tokens and the mask that `SFTTrainer` makes for `assistant_only_loss`, if there are any."""
    from jinja2 import TemplateError
    from trl.data_utils import _tokenize

    messages = row["messages"]
    if re.match("llava|idefics|smolvlm", name):
        messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    try:
        found = _tokenize(tokenizer, messages, tools=row.get("tools"), return_assistant_tokens_mask=True)
    except TemplateError:
        return [], []
    return found["input_ids"], np.array(found["assistant_masks"], bool)


def labelled(tokenizer, template):
    """The tokens of each conversation that is accepted, with which of them have a loss."""
    options = {
        "packing": False,
        "batch_size": 1,
        "train": False,
        "length": 9999,
        "on_error": sp.Skip(share=1),
    }
    source = sp.from_iterable(list(ROWS.values()))
    batches = sp.graph("conversations", source, tokenizer=tokenizer, chat_template=template, **options)
    return {tuple(batch["input_ids"][0].tolist()): (batch["labels"][0] != -100).numpy() for batch in batches}


@pytest.mark.parametrize("name", TRAINING)
def test_the_labels_are_trls_with_its_marks_and_also_without_them(name):
    tokenizer = tokenizer_for(name)
    source = tokenizer.chat_template = re.sub(r"strftime_now\([^)]*\)", "'today'", tokenizer.chat_template)
    marked, found = (labelled(tokenizer, one) for one in (source, without_marks(source)))
    known = next((texts for pattern, texts in DIFFERENCES.items() if re.match(pattern, name)), set())
    assert marked.keys() == found.keys()
    for kind, row in ROWS.items():
        ids, mask = as_trl_has_it(tokenizer, name, row)
        if tuple(ids) not in marked:
            assert not re.search(NEEDED[kind], tokenizer.decode(ids)), f"{kind} is refused for no reason"
            continue
        assert marked.pop(tuple(ids)).tolist() == mask.tolist()
        differences = {text.strip() for text in stretches(tokenizer, ids, found[tuple(ids)] != mask)}
        assert differences <= known | {""}, kind
    assert not marked


def test_trl_has_its_templates_where_they_are_looked_for():
    assert len(TRAINING) > 50


@pytest.mark.parametrize(
    ("name", "kind", "variables", "expected"),
    [
        ("qwen3", "plain", {}, ["<think>\n\n</think>\n\nHello.<|im_end|>"]),
        ("qwen3", "plain", {"enable_thinking": False}, ["Hello.<|im_end|>"]),
        ("qwen3", "reasoning", {}, ["4<|im_end|>", "<think>\nSixes.\n</think>\n\n42<|im_end|>"]),
        ("qwen3_5_think", "plain", {}, ["\n</think>\n\nHello.<|im_end|>"]),
        ("cohere2", "plain", {}, ["Hello.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("llama3_1_v2", "turns", {}, [f"{text}.<|eot_id|>" for text in ("Un", "Deux", "Trois")]),
        ("llava_next", "plain", {}, [" Hello.</s>"]),
        ("glm4moe", "reasoning", {}, ["\n<think></think>\n4<|user|>", "\n<think>Sixes.</think>\n42<|user|>"]),
        (
            "gptoss",
            "reasoning",
            {},
            [
                "<|channel|>final<|message|>4<|end|>",
                "<|channel|>analysis<|message|>Sixes.<|end|>"
                "<|start|>assistant<|channel|>final<|message|>42<|return|>",
            ],
        ),
    ],
)
def test_the_loss_is_on_what_follows_the_generation_prompt(name, kind, variables, expected):
    assert learnt(ROWS[kind] | {"chat_template_kwargs": variables}, tokenizer_for(name)) == expected


@pytest.mark.parametrize(
    ("name", "calling", "answering"),
    [
        (
            "gptoss",
            ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
            "<|channel|>final<|message|>Cold.<|return|>",
        ),
        (
            "mistral_nemo",
            '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "call00001"}]<eos>',
            "Cold.<eos>",
        ),
        (
            "gemma4",
            '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
            "Cold.<turn|>",
        ),
    ],
)
@pytest.mark.parametrize("outcome", ["-7 C", "<p>-7 C</p>\n", ""])
def test_a_call_is_learnt_and_its_result_is_not(name, calling, answering, outcome):
    messages = [user("Oslo?"), call('{"city": "Oslo"}'), result(outcome), answer("Cold.")]
    assert learnt({"messages": messages, "tools": TOOLS}, tokenizer_for(name)) == [calling, answering]


OPEN_ENDED = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"


def test_a_last_answer_that_the_template_leaves_open_ends_as_an_earlier_one_would():
    chat, tokenizer = weather_in("Oslo", 1), tokenizer_for("glm4moe")
    calling, answering = learnt(chat, tokenizer)
    assert (calling[-15:], answering[-13:]) == ("<|observation|>", "Cold.<|user|>")
    assert learnt(chat[:2], tokenizer) == [calling]


def test_a_template_with_no_end_token_gets_the_tokenizers_or_is_refused():
    tokenizer = chat_models.byte_tokenizer(["<s>"], OPEN_ENDED)
    assert learnt(ROWS["turns"], tokenizer) == ["Un.;", "Deux.;", "Trois.;<eos>"]
    tokenizer.eos_token = None
    with pytest.raises(sp.GraphError, match="could not learn to stop"):
        learnt(ROWS["plain"], tokenizer)


def test_a_template_that_writes_only_the_name_of_a_call_is_refused_if_there_are_arguments():
    template = PLAIN.replace("<e>", "{{ m.tool_calls[0].function.name if m.tool_calls }}<e>")
    assert learnt([user("q"), call({})], chat_template=template) == ["weather<e>"]
    for arguments in ({"city": "Oslo"}, '{"city": "Oslo"}'):
        with pytest.raises(sp.SampleError, match="leaves out the arguments"):
            learnt([user("q"), call(arguments)], chat_template=template)


def test_a_result_has_no_loss_even_within_a_templates_own_marks():
    template = (
        "{% for m in messages if m.role != 'tool' %}<s>{% generation %}"
        "{{ m.content if m.role == 'assistant' }}"
        "{{ m.tool_calls[0].function.name + '<r>' + messages[loop.index].content if m.tool_calls }}"
        "{% endgeneration %}{{ m.content if m.role == 'user' }}<e>{% endfor %}"
    )
    chat = [user("Oslo?"), call({}), result("-7 C"), answer("Cold.")]
    assert learnt(chat, chat_template=template) == ["weather<r>", "Cold."]


def test_gpt_oss_may_drop_the_text_beside_an_earlier_call_and_llama_may_not():
    messages = [user("Oslo?"), call({"city": "Oslo"}, "Let me look."), result("-7 C"), answer("Cold.")]
    assert len(learnt(messages, tokenizer_for("gptoss"))) == 2
    with pytest.raises(sp.SampleError, match="leaves out the text of message 1"):
        learnt(messages, tokenizer_for("llama3_1"))


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "llama3"])
@pytest.mark.parametrize("text", ["<table>x</table>", "  a \n", "", "user", "~^~", "<b>"])
def test_an_answer_is_learnt_whole_whatever_its_text(name, text):
    chat = [user(text), answer(text), user("<doc>q</doc>\n"), answer(text), user("q"), answer("a")]
    end = {"qwen3": "<|im_end|>", "gemma3": "<end_of_turn>", "llama3": "<|eot_id|>"}[name]
    assert learnt(chat, tokenizer_for(name))[:2] == [(text if name == "qwen3" else text.strip()) + end] * 2


@pytest.mark.parametrize(
    ("name", "usual", "chosen"),
    [("llama3_2", "26 Jul 2024", "03 Feb 2030"), ("gptoss", "2024-07-26", "2030-02-03")],
)
def test_the_date_is_that_of_the_run_and_not_of_the_day(name, usual, chosen):
    assert usual in written(ROWS["plain"], tokenizer_for(name))[0]
    assert chosen in written(ROWS["plain"], tokenizer_for(name), date="2030-02-03")[0]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "gptoss", "gemma4", "qwen3_training"])
def test_a_long_conversation_is_written_no_more_often_than_a_short_one(name):
    tokenizer, counts, calls = tokenizer_for(name), [], []
    options = {"chat_template_kwargs": {"note": lambda: calls.append(1) or ""}, "length": 99_999}
    tokenizer.chat_template = "{{ note() }}" + tokenizer.chat_template
    for rounds in (2, 30):
        row = {"messages": [one for n in range(rounds) for one in weather_in(f"city {n}", n)], "tools": TOOLS}
        pipe = sp.graph("conversations", sp.from_iterable([row]), tokenizer=tokenizer, **options)
        calls.clear()
        list(pipe)
        counts.append(len(calls))
    assert 2 <= counts[0] == counts[1] <= 6


def test_a_model_with_a_template_of_its_own_for_tools():
    for_tools = "{% for t in tools %}{{ t.function.name }}{% endfor %}" + PLAIN
    tokenizer = chat_models.byte_tokenizer(["<s>", "<e>"], {"default": PLAIN, "tool_use": for_tools})
    assert written(ROWS["plain"], tokenizer)[0].startswith("<s>")
    text, answers = written(ROWS["plain"] | {"tools": TOOLS}, tokenizer)
    assert (text[:10], answers) == ("weather<s>", ["Hello.<e>"])


def test_a_template_that_rewrites_a_text_is_refused():
    with pytest.raises(sp.SampleError, match="rewrites the text of a message"):
        written(ROWS["plain"], TOKENIZER, chat_template=PLAIN.replace("m.content", "m.content | length"))


@pytest.mark.parametrize("kind", ["bytes", "pieces", "pieces after a space", "bytes in lower case"])
def test_the_answers_tokens_are_found_whatever_the_tokenizer_does_to_the_text(kind):
    raw = tokenizers.Tokenizer.from_str(TOKENIZER.backend_tokenizer.to_str())
    if kind.startswith("pieces"):
        pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
        numbers = {piece: number for number, piece in enumerate(pieces)}
        raw = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [("▁", "a")], byte_fallback=True))
        raw.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
            prepend_scheme="always" if "space" in kind else "never"
        )
        raw.decoder = tokenizers.decoders.ByteFallback()
        raw.add_special_tokens(["<s>", "<e>"])
    raw.normalizer = tokenizers.normalizers.Lowercase() if "lower" in kind else None
    raw.enable_truncation(5)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, chat_template=PLAIN, eos_token="<e>"
    )
    found = learnt([user("Ünï 😀 a?"), answer("ça a 😀"), user("İ?"), answer("é")], tokenizer)
    assert [text.replace("▁", " ") for text in found] == ["ça a 😀<e>", "é<e>"]


@pytest.mark.parametrize(
    "name", ["smollm2", "olmo3_instruct", "qwen2_5", "qwen3_thinking_2507", "llama3_1", "gptoss"]
)
@pytest.mark.parametrize("opening", [[], [user("")]])
def test_an_answer_that_opens_a_conversation_is_learnt_without_the_default_system_prompt(name, opening):
    rest, tokenizer = [answer("<b>hello</b>"), user("q"), answer("a")], tokenizer_for(name)
    assert learnt([*opening, *rest], tokenizer) == learnt([user("hi"), *rest], tokenizer)


def test_an_answer_that_speaks_of_thoughts_is_not_taken_to_have_one():
    chat = [user("q"), answer("Use <think> and </think> tags."), user("q"), answer("a")]
    assert learnt(chat)[0] == "Use <think> and </think> tags.<e>"
    with pytest.raises(sp.SampleError, match="leaves out the text of message 1"):
        learnt(chat, tokenizer_for("qwen3"))
