"""The pages of the manual, and the data that their examples expect to find."""

import json
import re
import shutil
from itertools import pairwise

from support import ROOT, command, encoded, film, noise_image, sound, tone, write_tar

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """The fenced blocks of a page, each as its language and its text."""
    return re.findall(r"^```(\S+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def examples(page):
    return [text for language, text in blocks(page) if language == "python"]


def write_data(folder, pictures):
    """Small datasets, and tiny models in folders that have the names of real ones."""
    import chat_models

    for name in ("data", "pairs", "speech", "clips", "corpus"):
        (folder / name).mkdir(parents=True)
    for shard, (first, end) in enumerate(pairwise([0, 13, 17, 30, 43, 47, 60])):
        pairs = [((f"{n}.jpg", encoded(noise_image(n))), (f"{n}.cls", b"%d" % n)) for n in range(first, end)]
        write_tar(folder / "data" / f"train-{shard:03d}.tar", [member for pair in pairs for member in pair])
    shutil.copytree(pictures, folder / "validation")
    media = {
        "pairs": lambda n: {"jpg": encoded(noise_image(n)), "json": b'{"width": %d}' % (30 + n)},
        "speech": lambda n: {"flac": sound(tone(440, 0.5 + n / 40))},
        "clips": lambda n: {"mp4": film(10)},
    }
    for name, fields in media.items():
        samples = [fields(n) | {"txt": b"thing %d" % n} for n in range(4 if name == "clips" else 20)]
        members = [(f"{n}.{field}", data) for n, one in enumerate(samples) for field, data in one.items()]
        write_tar(folder / name / "000.tar", members)
    rows = {
        "corpus/part-0.jsonl": [{"text": f"the answer of the user {n} " * (1 + n % 5)} for n in range(60)],
        "chats.jsonl": [{"messages": chat} for chat in chat_models.chats(40)],
        "pairs.jsonl": [
            {"prompt": f"question {n}", "chosen": "the answer", "rejected": "no"} for n in range(9)
        ],
    }
    for name, values in rows.items():
        (folder / name).write_text("".join(json.dumps(value) + "\n" for value in values))
    tokenizer = chat_models.tokenizer()
    tokenizer.eos_token = "<|im_end|>"
    for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct"):
        tokenizer.save_pretrained(folder / "HuggingFaceTB" / name)
        chat_models.language_model().save_pretrained(folder / "HuggingFaceTB" / name)
    (folder / "books").mkdir()
    (folder / "books" / "0.txt").write_text("".join(f"the user of {n} " * 40 + "\n" for n in range(20)))
    for source, out in ("corpus", "tokens"), ("books", "book-tokens"):
        result = command(
            "tokenize", folder / source, folder / out, "--tokenizer", folder / "HuggingFaceTB" / name
        )
        assert result.returncode == 0, result.stderr
