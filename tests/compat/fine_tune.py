"""Fine-tunes DistilBERT with Trainer's defaults, resumes from halfway, and prints what happened.

    python fine_tune.py DIRECTORY [MODEL]

Without a model's name, it is a small one with random weights.
"""

import json
import sys

import torch
import transformers as hf

TEXTS = [
    f"{subject} was {verdict}{ending}"
    for subject in ("The film", "Every minute of this long evening", "Her acting", "The plot")
    for verdict in ("wonderful", "a bore")
    for ending in (".", ", and I told all of my friends so.")
]
NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}


def model_and_tokens(name):
    hf.set_seed(0)
    if name:
        model = hf.AutoModelForSequenceClassification.from_pretrained(name, **NO_DROPOUT)
        return model, hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True)
    size = {"vocab_size": 128, "dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2}
    model = hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**size, **NO_DROPOUT))
    return model, {"input_ids": [list(text[-16:].encode()) for text in TEXTS]}


def run(directory, name, checkpoint=None):
    model, tokens = model_and_tokens(name)
    data = [
        {"labels": int("wonderful" in text), **{key: tokens[key][row] for key in tokens}}
        for row, text in enumerate(TEXTS)
    ]
    arguments = hf.TrainingArguments(directory, logging_steps=1, save_steps=3)
    trainer = hf.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume_from_checkpoint=checkpoint)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    losses.append(trainer.evaluate()["eval_loss"])
    trainer.save_model(f"{directory}/final")
    saved = hf.AutoModelForSequenceClassification.from_pretrained(f"{directory}/final")
    assert torch.equal(saved.classifier.weight, model.classifier.weight.cpu())
    return {"device": model.device.type, "losses": losses}


def main(directory, name=None):
    whole = run(f"{directory}/whole", name)
    resumed = run(f"{directory}/resumed", name, f"{directory}/whole/checkpoint-3")
    print(json.dumps({**whole, "resumed": resumed["losses"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
