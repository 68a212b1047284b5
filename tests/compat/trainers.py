"""Trains a small model with a framework, and prints where its weights were and how its loss fell.

python trainers.py hugging_face|lightning DIRECTORY OPTIONS_AS_JSON
"""

import json
import sys

import torch

import torch_xla


def report(model, losses):
    if torch_xla.runtime.global_ordinal() == 0:
        devices = {each.device.type for each in model.parameters()}
        sharded = all(hasattr(each, "placements") for each in model.parameters())
        print(f"\n{json.dumps({'devices': sorted(devices), 'sharded': sharded, 'losses': losses})}")


def hugging_face(directory, **options):
    import transformers as hf

    def train(checkpoint=None):
        hf.set_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, num_hidden_layers=2, **sizes))
        rows = [{"input_ids": row, "labels": row} for row in [list(range(1, 9))] * 32]
        steps = {"max_steps": 6, "logging_steps": 1, "save_steps": 3, "learning_rate": 0.02}
        arguments = hf.TrainingArguments(directory, optim="adamw_torch", **steps, **options)
        trainer = hf.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=checkpoint)
        return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    model, losses = train()
    saved = hf.AutoModelForCausalLM.from_pretrained(f"{directory}/checkpoint-6")
    tokens = torch.arange(1, 9)[None]
    assert saved(tokens, labels=tokens).loss < losses[-1]
    resumed = train(f"{directory}/checkpoint-3")[1]
    torch.testing.assert_close(resumed, losses, rtol=0, atol=1e-4)
    report(model, losses)


def lightning(directory, **options):
    import lightning

    losses = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, x):
            losses.append((self.layer(x) - x.sum(1, keepdim=True)).square().mean())
            self.log("loss", losses[-1], sync_dist=True)
            assert (self.layer(x).dtype == torch.bfloat16) == ("precision" in options)
            return losses[-1]

        validation_step = forward = lambda self, x: self.layer(x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_train_end(self):
            report(self, [each.item() for each in losses])

    torch.manual_seed(0)
    rows = torch.utils.data.DataLoader(torch.ones(16, 2), 4)
    trainer = lightning.Trainer(
        max_epochs=3, default_root_dir=directory, enable_progress_bar=False, **options
    )
    trainer.fit(Model(), rows, rows)


def main(index, framework, directory, options):
    globals()[framework](directory, **json.loads(options))


if __name__ == "__main__":
    torch_xla.launch(main, sys.argv[1:])
