"""Tiny tokenizers and models of transformers, which need no download."""

from importlib.util import find_spec
from pathlib import Path

import tokenizers
import torch
import transformers

CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IN_PARTS = (
    "{% for m in messages %}{{ m.role | upper }}: {% for part in m.content %}{{ part.text }}{% endfor %}"
    "{{ '<|im_end|>' if m.role == 'assistant' else ' ' }}{% endfor %}"
)
"""The style of LLaVA's processor, whose template takes each message as a list of parts."""
IMAGE_TOKENS = 4
TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


def tokenizer(template=CHAT_ML):
    """It has merges, so a token may begin with the space ahead of an answer."""
    model = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<|im_start|>", "<|im_end|>", "<image>"]
    model.train_from_iterator(
        ["the question and the answer of the user and assistant"] * 9,
        300,
        special_tokens=special,
        show_progress=False,
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(model.to_str()),
        pad_token="<pad>",
        chat_template=template,
    )


def processor():
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    return transformers.LlavaProcessor(
        images, tokenizer(None), 4, "default", chat_template=IN_PARTS, num_additional_image_tokens=1
    )


def _text_config():
    return transformers.LlamaConfig(
        vocab_size=300,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
    )


def language_model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(_text_config())


def vision_language_model():
    torch.manual_seed(0)
    vision = transformers.CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=1,
        image_size=8,
        patch_size=4,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=_text_config(), image_token_index=3, initializer_range=0.5
    )
    return transformers.LlavaForConditionalGeneration(config)


def chats(count):
    """Conversations of one to three rounds, each of which names its number."""
    return [
        [
            {"role": role, "content": f"{word} {number} {'the ' * (number % 4)}{turn}"}
            for turn in range(1 + number % 3)
            for role, word in [("user", "question"), ("assistant", "answer")]
        ]
        for number in range(count)
    ]


def trl_template(name):
    """A chat template from the installed TRL."""
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


def byte_tokenizer(special, template=None, **options):
    """Each byte is a token, as is each special text."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({one: n for n, one in enumerate(letters)}, []))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    raw.add_special_tokens(["<pad>", "<bos>", "<eos>", *special])
    names = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, chat_template=template, **names | options
    )


TEXT = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
}
_SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 16,
    "patch_size": 4,
}


def qwen2_vl():
    """A processor and a model. An image's tokens depend on its size, and have three positions each."""
    names = [
        "<|im_start|>",
        "<|im_end|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ]
    text = byte_tokenizer(names)
    images = transformers.Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=1024)
    videos = transformers.Qwen2VLVideoProcessor()
    processor = transformers.Qwen2VLProcessor(images, text, videos, chat_template=trl_template("qwen2_5_vl"))
    start, end, image, video = text.convert_tokens_to_ids(names[2:])
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 1, "patch_size": 4},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    torch.manual_seed(0)
    return processor, transformers.Qwen2VLForConditionalGeneration(config)


def smolvlm():
    """An image is cut into as many tiles as its shape needs."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    names = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    text = byte_tokenizer(names + tiles)
    images = transformers.SmolVLMImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    processor = transformers.SmolVLMProcessor(
        images, text, transformers.SmolVLMVideoProcessor(), 4, chat_template=trl_template("smolvlm")
    )
    config = transformers.SmolVLMConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=_SIGLIP,
        image_token_id=text.convert_tokens_to_ids("<image>"),
        pad_token_id=256,
    )
    torch.manual_seed(0)
    return processor, transformers.SmolVLMForConditionalGeneration(config)


def gemma3():
    """One token begins an image and another fills it, and an image's tokens all see each other."""
    tokens = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    text = byte_tokenizer(["<start_of_turn>", "<end_of_turn>", *tokens.values()], extra_special_tokens=tokens)
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, text, trl_template("gemma3"), image_seq_length=4)
    begin, end, image = text.convert_tokens_to_ids(list(tokens.values()))
    config = transformers.Gemma3Config(
        text_config=TEXT | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=_SIGLIP,
        mm_tokens_per_image=4,
        boi_token_index=begin,
        eoi_token_index=end,
        image_token_index=image,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # it starts as zeros
    return processor, model


def llava():
    return processor(), vision_language_model()


WITH_VISION = {make.__name__: make for make in (llava, qwen2_vl, smolvlm, gemma3)}
