"""Tiny tokenizers and models of transformers, which need no download."""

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
