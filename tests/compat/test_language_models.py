"""Hugging Face's Trainer on packed rows, with no collator."""

import json
from contextlib import nullcontext

import pytest
import torch
import transformers
import trl

import chat_models
import language_trainers
import shardpipes as sp
from row_files import file_bytes, write_megatron
from shardpipes._compat.trainers.packed_inputs import for_model
from shardpipes.huggingface import ShardTrainer
from shardpipes.trl import SFTTrainer
from support import noise_image


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, chats = tmp_path_factory.mktemp("chats"), chat_models.chats(30)
    (folder / "texts.parquet").write_bytes(file_bytes("parquet", [{"text": str(chat)} for chat in chats]))
    (folder / "chats.jsonl").write_bytes(file_bytes("jsonl", [{"messages": chat} for chat in chats]))
    (folder / "llava.json").write_text(
        json.dumps([{"messages": chat, "image": f"{n}.png"} for n, chat in enumerate(chats)])
    )
    for number in range(len(chats)):
        noise_image(number).resize((16 + 8 * (number % 3), 16)).save(folder / f"{number}.png")
    return folder


def setting(name, data):
    options = {"tokenizer": chat_models.tokenizer(), "length": 256, "batch_size": 2}
    if name == "images":
        options["tokenizer"] = chat_models.processor()
        return chat_models.vision_language_model(), sp.graph("conversations", data / "llava.json", **options)
    if name == "conversations":
        return chat_models.language_model(), sp.graph("conversations", data / "chats.jsonl", **options)
    return chat_models.language_model(), sp.graph(
        "text_packed", data / "texts.parquet", labels=name == "labels", **options
    )


def trainer(model, pipe, folder, **options):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        logging_strategy="no",
        learning_rate=0.01,
        **options,
    )
    return ShardTrainer(model, arguments, train_dataset=pipe)


NAMES = pytest.mark.parametrize("name", ["text", "labels", "conversations", "images"])


@NAMES
def test_it_trains_and_resumes_to_the_same_weights(data, tmp_path, name):
    options = {"max_steps": 8, "save_steps": 3, "gradient_accumulation_steps": 2}
    whole = trainer(*setting(name, data), tmp_path, dataloader_num_workers=1, **options)
    before = whole.evaluate(whole.train_dataset)["eval_loss"]
    whole.train()
    assert whole.evaluate(whole.train_dataset)["eval_loss"] < 0.9 * before
    model, pipe = setting(name, data)
    if name == "images":  # transformers saves LLaVA's weights under names that only this call knows
        model = type(model).from_pretrained(tmp_path / "checkpoint-3")
    resumed = trainer(model, pipe, tmp_path, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    sp.testing.assert_same(dict(resumed.model.state_dict()), dict(whole.model.state_dict()))


@NAMES
def test_the_loss_of_packed_rows_is_that_of_their_documents_run_separately(data, tmp_path, name):
    model, pipe = setting(name, data)
    running, batch = (
        trainer(model.eval(), pipe, tmp_path, max_steps=1),
        max(pipe, key=lambda batch: batch["document_ids"].max()),
    )
    model.config.get_text_config().use_cache = True  # as older Trainers leave it
    total = targets = 0
    images = iter(batch.get("pixel_values", ()))
    for row, numbers in enumerate(batch["document_ids"]):
        for number in range(1, int(numbers.max()) + 1):
            tokens, labels = (
                batch.get(name, batch["input_ids"])[row, numbers == number][None]
                for name in ("input_ids", "labels")
            )
            count, image = int((labels[0, 1:] != -100).sum()), next(images, None)
            more = {} if image is None else {"pixel_values": image[None]}
            total, targets = (
                total + (model(input_ids=tokens, labels=labels, **more).loss * count if count else 0),
                targets + count,
            )
    assert batch["document_ids"].max() > 1
    assert running.compute_loss(model, dict(batch)).item() == pytest.approx(total.item() / targets, rel=1e-5)
    unseparated = for_model(model, batch) | {"attention_mask": torch.ones_like(batch["input_ids"])}
    assert model(**unseparated).loss.item() != pytest.approx(total.item() / targets, rel=1e-4)


@pytest.mark.parametrize(
    "name", [*chat_models.WITH_VISION, "gpt2", "mixtral", "qwen3", "gemma3_text", "phi3"]
)
@pytest.mark.parametrize("with_trl", [False, True])
def test_each_kind_of_model_has_the_same_loss_for_packed_and_separate_conversations(
    data, tmp_path, name, with_trl
):
    if name in chat_models.WITH_VISION:
        (processor, model), path = chat_models.WITH_VISION[name](), data / "llava.json"
    else:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **chat_models.TEXT)
        model, path = transformers.AutoModelForCausalLM.from_config(config), data / "chats.jsonl"
        processor = chat_models.tokenizer()
    few = sp.graph("samples", path, train=False).header(5)
    [packed], separate = (
        sp.graph("conversations", few, tokenizer=processor, train=False, length=700, **options)
        for options in ({}, {"packing": False, "batch_size": 1})
    )
    total = targets = 0
    for batch in separate:
        del batch["document_ids"]
        count = int((batch["labels"] != -100).sum())
        total, targets = total + model.eval()(**batch).loss.item() * count, targets + count
    running = trainer(model, separate, tmp_path, max_steps=1)
    if with_trl:
        arguments = language_trainers.config(trl.SFTConfig, tmp_path, max_steps=1, router_aux_loss_coef=0)
        running = SFTTrainer(model, arguments, train_dataset=separate, processing_class=processor)
    assert packed["document_ids"].max() > 1
    assert running.compute_loss(model, packed).item() == pytest.approx(total / targets, rel=1e-5)


def test_flash_attention_is_told_where_the_documents_are_but_not_in_the_vision_tower(data, tmp_path):
    """The kernels need a GPU, so a function with their interface notes what each layer is given."""
    boundaries = {}

    def attention(module, query, key, value, attention_mask, **options):
        boundaries[type(module).__name__] = options.get("cu_seq_lens_q"), options.get("max_length_k")
        return value.transpose(1, 2), None

    transformers.AttentionInterface.register("like_flash", attention)
    model, pipe = setting("images", data)
    model.config.text_config._attn_implementation_internal = "like_flash"
    model.config.vision_config._attn_implementation_internal = "like_flash"
    [batch] = pipe.peek()
    trainer(model, pipe, tmp_path, max_steps=1).compute_loss(model, dict(batch))
    expected = {"CLIPAttention": (None, None), "LlamaAttention": (batch["cu_seqlens"], batch["max_seqlen"])}
    sp.testing.assert_same(dict(sorted(boundaries.items())), expected)


SMALL = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 1}
LLAMA_LIKE = SMALL | {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


@pytest.mark.parametrize(
    ("name", "options", "is_refused"),
    [
        ("mpt", {"vocab_size": 300, "d_model": 32, "n_layers": 1, "n_heads": 2}, True),
        ("bloom", SMALL | {"n_head": 2}, True),
        ("mamba", SMALL, True),
        ("lfm2", LLAMA_LIKE | {"layer_types": ["conv"]}, True),
        ("qwen3_next", LLAMA_LIKE | LINEAR_ATTENTION | {"num_experts": 2, "num_experts_per_tok": 1}, True),
        ("qwen3_5_text", LLAMA_LIKE | LINEAR_ATTENTION, True),
        ("mixtral", LLAMA_LIKE, False),
        ("gpt2", {"vocab_size": 300, "n_embd": 32, "n_layer": 1, "n_head": 2}, False),
    ],
)
def test_a_model_that_lets_documents_see_each_other_is_refused(tmp_path, name, options, is_refused):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **options))
    running = trainer(
        model, sp.from_iterable([[1, 2, 3], [4, 5]]).pack(8).batch(1).collate(), tmp_path, max_steps=1
    )
    with pytest.raises(sp.GraphError, match="see each other.*packing=False") if is_refused else nullcontext():
        assert running.train().global_step == 1


def test_a_trainer_ends_no_epoch_of_token_files_at_the_length_of_the_first(tmp_path):
    write_megatron(tmp_path / "a.bin", [[5] * (n * 7 % 13 + 2) for n in range(60)])
    documents = sp.list_shards(tmp_path / "a.bin").sharding_filter().load_tokens().detshuffle()
    pipe = documents.pack(16, window=2, shift_labels=True, source_id=0).batch(1).collate()
    loader = sp.DataLoader2(pipe, seed=42)
    lengths = [loader.set_epoch(epoch) or len(loader) for epoch in range(3)]
    assert max(lengths) > lengths[0]
    model, seen = chat_models.language_model(), []
    model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["input_ids"]), with_kwargs=True)
    trainer(model, pipe, tmp_path / "out", max_steps=sum(lengths), save_strategy="no").train()
    assert sum(int((ids == 5).sum()) for ids in seen if ids.shape[1] == 16) == 3 * sum(
        n * 7 % 13 + 2 for n in range(60)
    )
