"""Short ways to write conversations, and to see what a graph makes of them."""

import json

import numpy as np

import chat_models
import shardpipes as sp

PLAIN = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<e>{% endfor %}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
FULL = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}:"
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}" + CALLS + "<e>{% endfor %}"
    "{{ '<s>assistant:' if add_generation_prompt }}"
)
"""It writes tools, calls and reasoning."""
TOKENIZER = chat_models.byte_tokenizer(["<s>", "<e>", "<r>", "<image>"], FULL)
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
WEATHER = {"name": "weather", "description": "The weather.", "parameters": CITY | {"required": ["city"]}}
TOOLS = [{"type": "function", "function": WEATHER}]


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, content="", number=1, **fields):
    function = {"name": "weather", "arguments": arguments}
    calls = [{"id": f"call{number:05}", "type": "function", "function": function}]
    return answer(content, tool_calls=calls, **fields)


def result(content, number=1):
    return {"role": "tool", "content": content, "name": "weather", "tool_call_id": f"call{number:05}"}


def jsonl(folder, rows, name="chats"):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / f"{name}.jsonl"


def stretches(tokenizer, ids, mask):
    """The texts of the runs of tokens for which the mask is set."""
    edges = np.flatnonzero(np.diff(np.r_[0, np.asarray(mask, int), 0])).reshape(-1, 2)
    return [tokenizer.decode(ids[start:end]) for start, end in edges]


def written(row, tokenizer=TOKENIZER, **options):
    """The text of a row or of a list of messages, and the stretches of it that have a loss."""
    source = sp.from_iterable([row if isinstance(row, dict) else {"messages": row}])
    [batch] = sp.graph("conversations", source, tokenizer=tokenizer, packing=False, length=99_999, **options)
    [ids], [labels] = batch["input_ids"], batch["labels"]
    assert (labels == ids)[labels != -100].all()
    return tokenizer.decode(ids), stretches(tokenizer, ids, labels != -100)


def learnt(row, tokenizer=TOKENIZER, **options):
    return written(row, tokenizer, **options)[1]
