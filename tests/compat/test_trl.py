"""TRL's trainers with pipes, and the gradients of a step on any number of ranks and batches."""

import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

import chat_models
import shardpipes as sp
from language_trainers import config, gradients_of_an_epoch, pipe_for, write_data
from shardpipes.huggingface import ShardTrainerMixin
from shardpipes.trl import DPOTrainer, SFTTrainer
from support import torchrun


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("chats"))


@pytest.fixture(scope="module")
def ranks(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    done = torchrun(2, Path(__file__).parent / "jobs" / "with_trl.py", data, folder)
    assert done.returncode == 0, done.stderr[-8000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("graph", ["conversations", "preferences"])
def test_it_trains_on_two_ranks_and_resumes_to_the_same_weights(ranks, graph):
    (whole, resumed), (other, _) = (rank[graph] for rank in ranks)
    assert whole["after"] < 0.9 * whole["before"]
    assert resumed["weights"] == whole["weights"] == other["weights"]


def assert_close(found, expected):
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("graph", ["text_packed", "conversations", "preferences"])
def test_the_gradients_do_not_depend_on_ranks_or_accumulation(ranks, data, tmp_path, graph):
    expected = gradients_of_an_epoch(graph, data, tmp_path, batch_size=99)
    assert_close(gradients_of_an_epoch(graph, data, tmp_path, batch_size=1), expected)
    assert_close(torch.tensor(ranks[0]["gradients"][graph]), expected)
    if graph != "preferences":
        assert_close(gradients_of_an_epoch(graph, data, tmp_path, with_trl=True, batch_size=1), expected)


@pytest.mark.parametrize("name", ["llama", "mamba", "bloom"])
def test_unpacked_rows_give_the_gradient_of_the_mean_over_all_tokens(data, tmp_path, name):
    """These models use the Trainer's count of a step's tokens in different ways, or not at all."""

    def model():
        torch.manual_seed(0)
        small = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **small))

    [batch], plain = pipe_for("conversations", data, packing=False, batch_size=99), model()
    plain(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")}).loss.backward()
    expected = torch.cat([one.grad.flatten() for one in plain.parameters()])
    found = gradients_of_an_epoch("conversations", data, tmp_path, model(), packing=False, batch_size=4)
    assert_close(found, expected)


def trainer(kind, dataset, folder, arguments=None, **options):
    models = [chat_models.language_model() for _ in range(1 + (kind is DPOTrainer))]
    given = config(
        trl.DPOConfig if kind is DPOTrainer else trl.SFTConfig, folder, max_steps=1, **arguments or {}
    )
    return kind(*models, given, train_dataset=dataset, processing_class=chat_models.tokenizer(), **options)


def test_the_loss_of_pairs_is_that_of_trls_own_trainer(data, tmp_path):
    rows = [json.loads(line) for path in sorted(data.iterdir()) for line in path.read_text().splitlines()]
    pairs = [
        {"prompt": row["chosen"][:-1], **{one: row[one][-1:] for one in ("chosen", "rejected")}}
        for row in rows
    ]
    template = chat_models.CHAT_ML.replace("<|im_end|>\n", "<|im_end|>")  # TRL learns a newline after the end
    losses = []
    for dataset in (datasets.Dataset.from_list(pairs), None):
        running = trainer(DPOTrainer, dataset or pipe_for("preferences", data), tmp_path)
        running.processing_class.chat_template = template
        running.model.lm_head.weight.data *= 1.1
        ours = pipe_for("preferences", data, train=False, batch_size=8, chat_template=template)
        losses.append(running.evaluate(dataset or ours)["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) != pytest.approx(0.6931, rel=1e-2)


def test_trls_usual_options_a_loader_and_several_sets_for_evaluation(data, tmp_path):
    loader, held_out = (
        sp.DataLoader2(pipe_for("conversations", data)),
        pipe_for("conversations", data, train=False),
    )
    arguments = {"assistant_only_loss": True, "packing": True, "gradient_checkpointing": True}
    running = trainer(SFTTrainer, loader, tmp_path, arguments, eval_dataset={"a": held_out, "b": held_out})
    assert running.train().global_step == 1
    assert running.args.assistant_only_loss
    metrics = running.evaluate()
    assert metrics["eval_a_loss"] == metrics["eval_b_loss"] == running.evaluate(held_out)["eval_loss"]


def test_what_would_not_work_is_refused_with_advice(data, tmp_path):
    chats, pairs = pipe_for("conversations", data), pipe_for("preferences", data)
    for build, words in [
        (lambda: trainer(SFTTrainer, sp.graph("samples", data), tmp_path), 'single samples.*"conversations"'),
        (lambda: trainer(SFTTrainer, pairs, tmp_path), "without labels"),
        (lambda: trainer(DPOTrainer, chats, tmp_path), 'completion_mask.*"preferences"'),
        (lambda: trainer(SFTTrainer, chats, tmp_path, formatting_func=str), "formatting_func"),
        (lambda: trainer(DPOTrainer, pairs, tmp_path, {"precompute_ref_log_probs": True}), "precompute"),
    ]:
        with pytest.raises(sp.GraphError, match=words):
            build().train()


@pytest.mark.parametrize("bases", [(trl.GRPOTrainer,), (ShardTrainerMixin, trl.GRPOTrainer)])
def test_grpo_is_refused_a_pipe_that_is_swapped_in(tmp_path, bases):
    prompts, tokenizer = [{"prompt": f"question {n}"} for n in range(8)], chat_models.tokenizer()
    tokenizer.eos_token = "<|im_end|>"
    running = type("GRPO", bases, {})(
        chat_models.language_model(),
        lambda completions, **_: [0.0] * len(completions),
        config(trl.GRPOConfig, tmp_path, max_steps=1, num_generations=2, max_completion_length=2),
        datasets.Dataset.from_list(prompts),
        processing_class=tokenizer,
    )
    running.train_dataset = sp.from_iterable(prompts)
    with pytest.raises(sp.GraphError, match="the groups would be wrong"):
        running.train()
    with pytest.raises(ImportError, match="the groups would be wrong"):
        from shardpipes.trl import GRPOTrainer  # noqa: F401
