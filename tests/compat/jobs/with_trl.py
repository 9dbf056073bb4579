"""TRL's trainers, and the gradients of a step, on two ranks."""

import trl
from common import DATA, OUT, report

import chat_models
from language_trainers import config, gradients_of_an_epoch, pipe_for
from shardpipes.trl import DPOTrainer, SFTTrainer


def trained(kind, resume):
    options = {"max_steps": 7, "save_steps": 3, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    options |= {"dataloader_num_workers": 0 if resume else 1}
    models = [chat_models.language_model() for _ in range(1 + (kind == "preferences"))]
    trainer = (DPOTrainer if kind == "preferences" else SFTTrainer)(
        *models,
        args=config(trl.DPOConfig if kind == "preferences" else trl.SFTConfig, OUT / kind, **options),
        train_dataset=pipe_for(kind, DATA, batch_size=2),
        eval_dataset=pipe_for(kind, DATA, batch_size=2, train=False),
        processing_class=chat_models.tokenizer(),
    )
    before = None if resume else trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=resume and str(OUT / kind / "checkpoint-3"))
    weights = [value.flatten().tolist() for value in trainer.model.state_dict().values()]
    return {"weights": weights, "before": before, "after": trainer.evaluate()["eval_loss"]}


results = {kind: [trained(kind, None), trained(kind, True)] for kind in ("conversations", "preferences")}
results["gradients"] = {
    kind: gradients_of_an_epoch(kind, DATA, OUT / f"step-{kind}", batch_size=3).tolist()
    for kind in ("text_packed", "conversations", "preferences")
}
report(results)
