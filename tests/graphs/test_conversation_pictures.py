"""The images of a conversation: where they are found, how they are decoded, and what a processor makes."""

import base64
import json

import pytest
import torch
from PIL import Image

import chat_models
import shardpipes as sp
from chat_data import TOKENIZER, answer, jsonl, stretches, user
from support import encoded, epochs, noise_image, write_tar

REPLY = answer("a")


def grey(level, kind="PNG"):
    return encoded(Image.new("L", (8, 4), level), kind)


def batch_of(source, look=lambda image: image.getpixel((0, 0))[0], **options):
    options |= {"image_tokens": 2, "transform": lambda image: torch.tensor(look(image)), "packing": False}
    [batch] = sp.graph("conversations", source, tokenizer=TOKENIZER, **options)
    return batch


def seen(source, **options):
    return batch_of(source, **options)["pixel_values"].tolist()


@pytest.mark.parametrize(
    ("image", "level"), [(Image.new("RGBA", (4, 4)), 255), (Image.new("I;16", (4, 4), 0x4000), 64)]
)
def test_transparency_is_laid_on_white_and_depth_is_scaled(tmp_path, image, level):
    image.save(tmp_path / "a.png")
    assert seen(jsonl(tmp_path, [{"messages": [user("q"), REPLY], "image": "a.png"}])) == [level]


@pytest.mark.parametrize("exif_rotate", [False, True])
def test_a_photo_is_turned_as_decode_turns_it_and_its_tokens_fit(tmp_path, exif_rotate):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (32, 16)).save(tmp_path / "a.jpg", exif=exif)
    path = jsonl(tmp_path, [{"messages": [user("q"), REPLY], "image": "a.jpg"}])
    assert seen(path, look=lambda image: image.size, exif_rotate=exif_rotate) == [
        [16, 32] if exif_rotate else [32, 16]
    ]
    [batch] = sp.graph("conversations", path, tokenizer=chat_models.smolvlm()[0], exif_rotate=exif_rotate)
    text = chat_models.smolvlm()[0].decode(batch["input_ids"][0])
    assert ("<row_2_col_1>" in text, "<row_1_col_2>" in text) == (exif_rotate, not exif_rotate)


def test_images_that_are_named_in_their_parts(tmp_path):
    for level in (1, 2, 3):
        (tmp_path / f"{level}.png").write_bytes(grey(level))
    parts = [
        {"type": "image", "image": "2.png"},
        {"type": "image"},
        {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(grey(4)).decode()}"},
        },
        {"type": "image", "path": str(tmp_path / "1.png")},
    ]
    assert seen(jsonl(tmp_path, [{"messages": [user(parts), REPLY], "images": ["3.png"]}])) == [2, 3, 4, 1]


@pytest.mark.parametrize("path", ["{folder}/../a.png", "{folder}-other/a.png", "file:///a.png"])
def test_an_absolute_path_cannot_lead_out_of_the_folder(tmp_path, path):
    row = {"messages": [user("q"), REPLY], "image": path.format(folder=tmp_path)}
    with pytest.raises(sp.SampleError, match="within image_folder"):
        seen(jsonl(tmp_path, [row]))


@pytest.mark.parametrize(
    ("names", "expected"), [(None, [1, 2, 10]), (["a.10.bmp", "a.1.tiff", "a.2.gif"], [10, 1, 2])]
)
def test_a_tars_images_come_in_the_order_of_their_names_or_as_the_row_lists_them(tmp_path, names, expected):
    members = [(f"a.{n}.{kind}", grey(n, kind)) for n, kind in [(10, "bmp"), (2, "gif"), (1, "tiff")]]
    row = {"messages": [user("q"), REPLY], "images": names}
    write_tar(tmp_path / "a.tar", [*members, ("a.json", json.dumps(row).encode())])
    assert seen(tmp_path / "a.tar") == expected


def test_an_answer_that_quotes_the_image_token_has_it_as_text(tmp_path):
    (tmp_path / "a.png").write_bytes(grey(1))
    chat = [user("<image>q"), answer("<image><svg><image></image></svg>"), user("q"), REPLY]
    batch = batch_of(jsonl(tmp_path, [{"messages": chat, "image": "a.png"}]))
    [ids], [labels] = batch["input_ids"], batch["labels"]
    assert (ids == TOKENIZER.convert_tokens_to_ids("<image>")).sum() == 2
    assert stretches(TOKENIZER, ids, labels != -100) == [chat[1]["content"] + "<e>", "a<e>"]


SIZES = [[(40, 16)], [], [(16, 48), (24, 24)], [(30, 30)]]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Conversations with images of several sizes, each with the images and the file that names them."""
    folder, rows = tmp_path_factory.mktemp("pictures"), []
    for n, sizes in enumerate(SIZES):
        places = [{"type": "image", "image": f"{n}-{at}.png"} for at in range(len(sizes))]
        for at, size in enumerate(sizes):
            noise_image(n + at).resize(size).save(folder / f"{n}-{at}.png")
        question = [*places[:1], {"type": "text", "text": f"q{n}"}, *places[1:]]
        rows.append({"messages": [user(question), answer([{"type": "text", "text": f"a{n}"}])]})
    return jsonl(folder, rows), rows


@pytest.mark.parametrize(
    ("name", "answer_text"),
    [("qwen2_vl", "{}<|im_end|>"), ("smolvlm", " {}<end_of_utterance>"), ("gemma3", "{}<end_of_turn>")],
)
def test_a_conversation_is_what_its_processor_makes_of_it(pictures, name, answer_text):
    (processor, _), (path, rows) = chat_models.WITH_VISION[name](), pictures
    pipe = sp.graph("conversations", path, tokenizer=processor, packing=False, batch_size=1, train=False)
    [batches] = epochs(pipe, 1, workers=1)
    for n, (batch, row) in enumerate(zip(batches, rows, strict=True)):
        images = [Image.open(path.parent / f"{n}-{at}.png") for at in range(len(SIZES[n]))]
        text = processor.apply_chat_template(row["messages"])
        expected = processor(text=[text], images=[images] if images else None, return_tensors="pt")
        for field, value in expected.items():
            if name == "smolvlm" and field.startswith("pixel"):  # a row of tiles for each image, and no row
                is_real = batch["pixel_values"].flatten(2).any(2)
                assert torch.equal(batch[field][is_real], value[0])
            else:
                assert torch.equal(batch[field], value), field
        assert stretches(processor, batch["input_ids"][0], batch["labels"][0] != -100) == [
            answer_text.format(f"a{n}")
        ]


def test_truncation_keeps_all_the_tokens_around_an_image_or_none(pictures):
    (processor, _), (path, _) = chat_models.gemma3(), pictures
    chat = [user("q"), REPLY, user("<image>q"), REPLY]
    path = jsonl(path.parent, [{"messages": chat, "image": "0-0.png"}], "long")
    options = {"tokenizer": processor, "packing": False, "overlong": "truncate"}
    [whole] = sp.graph("conversations", path, **options)
    last = int(whole["token_type_ids"][0].nonzero().max())
    [cut] = sp.graph("conversations", path, length=last + 1, **options)
    assert processor.decode(cut["input_ids"][0]).endswith("<start_of_turn>user\n")
    assert "pixel_values" not in cut
