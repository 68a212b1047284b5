"""Programs that were written for PyTorch/XLA, and frameworks that look for it."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

from examples import torch_xla_script
from support import PYTHONPATH, ROOT, graphs_run, script_output

DISTILBERT = "distilbert/distilbert-base-uncased"


def test_a_script_in_the_usual_style_trains_as_eager_does(tmp_path, capsys):
    before = graphs_run()
    torch_xla_script.torch_xla.launch(torch_xla_script.train, args=(tmp_path / "model.pt",))
    assert capsys.readouterr().out.count("| Training Device=xla:0/0") == 4
    assert graphs_run() - before <= 41  # one a step, and the broadcast

    torch.manual_seed(0)
    data, model = torch_xla_script.make_data(), torch_xla_script.make_model()
    sampler = DistributedSampler(data, 1, 0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(data, 32, sampler=sampler):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
    saved = torch.load(tmp_path / "model.pt")
    torch.testing.assert_close(saved, model.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_loaded_model_moves_to_the_device_and_changes_mode(tmp_path):
    import transformers as hf

    size = {"vocab_size": 16, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
    config = hf.DistilBertConfig(dropout=0.0, attention_dropout=0.0, **size)
    hf.DistilBertModel(config).save_pretrained(tmp_path)
    model, tokens = hf.AutoModel.from_pretrained(tmp_path), torch.tensor([[1, 2, 3]])
    expected = model(tokens).last_hidden_state
    for moved in (model.to("xla"), hf.AutoModel.from_pretrained(tmp_path, device_map="xla")):
        actual = moved.train()(tokens.to("xla")).last_hidden_state
        torch.testing.assert_close(actual.cpu(), expected)


def trained(framework, directory, ranks=1, **options):
    command = [sys.executable, ROOT / "tests/compat/trainers.py", framework, directory]
    finished = subprocess.run(
        [*command, json.dumps(options)],
        env={**os.environ, "PYTHONPATH": PYTHONPATH, "CPU_NUM_DEVICES": str(ranks)},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    run = json.loads(next(x for x in finished.stdout.splitlines() if x.startswith('{"devices')))
    assert run["losses"][-1] < 0.9 * run["losses"][0]
    return run


def test_trainer_has_the_cpus_losses_on_two_ranks_with_and_without_fsdp(tmp_path):
    on_cpu = trained("hugging_face", tmp_path / "cpu", use_cpu=True)
    assert on_cpu["devices"] == ["cpu"]
    for name, options in ("plain", {}), ("fsdp", {"fsdp": True}):
        run = trained("hugging_face", tmp_path / name, ranks=2, **options)
        assert (run["devices"], run["sharded"]) == (["xla"], bool(options))
        assert run["losses"] == pytest.approx(on_cpu["losses"], abs=1e-3)


@pytest.mark.parametrize("options", [{"precision": "bf16-mixed"}, {"devices": 2}])
def test_lightning_trains_on_the_device(options, tmp_path):
    assert trained("lightning", tmp_path, accelerator="xla", **options)["devices"] == ["xla"]


def fine_tune(*arguments, **environment):
    source = f"""
        import runpy
        runpy.run_path(r"{ROOT}/tests/compat/fine_tune.py")["main"](*{list(map(str, arguments))})
        """
    return json.loads(script_output(source, timeout=900, **environment).splitlines()[-1])


@pytest.mark.slow
def test_trainer_takes_the_device_and_resumes(tmp_path):
    run = fine_tune(tmp_path)
    assert (run["device"], len(run["losses"])) == ("xla", 7)
    assert run["resumed"] == pytest.approx(run["losses"], abs=1e-6)


@pytest.mark.slow
def test_trainer_fine_tunes_distilbert_as_on_the_cpu(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(DISTILBERT, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {DISTILBERT}: {str(error).splitlines()[0]}")
    run = fine_tune(tmp_path / "xla", DISTILBERT)
    reference = fine_tune(tmp_path / "cpu", DISTILBERT, USE_TORCH_XLA="0")
    assert (run["device"], reference["device"]) == ("xla", "cpu")
    assert run["losses"][-1] < run["losses"][0] - 0.05
    assert run["losses"] == pytest.approx(reference["losses"], abs=1e-4)
    assert run["resumed"] == pytest.approx(run["losses"], abs=1e-5)


@pytest.mark.slow
def test_an_accelerate_loop_trains_and_prints(tmp_path):
    source = f"""
        import torch
        from accelerate import Accelerator

        torch.manual_seed(0)
        x = torch.randn(64, 4)
        loader = torch.utils.data.DataLoader(list(zip(x, x.sum(1, keepdim=True))), 8)
        accelerator, model = Accelerator(gradient_accumulation_steps=2), torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for epoch in range(5):
            for x, y in loader:
                with accelerator.accumulate(model):
                    loss = (model(x) - y).square().mean()
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 2.0)
                    optimizer.step()
                    optimizer.zero_grad()
            accelerator.save_state(r"{tmp_path}")
            accelerator.load_state(r"{tmp_path}")
        accelerator.print(accelerator.device.type, accelerator.gather(loss.detach()).item())
        """
    device, loss = script_output(source, timeout=600).split()
    reference_device, reference = script_output(source, timeout=600, USE_TORCH_XLA="0").split()
    assert (device, reference_device) == ("xla", "cpu")
    assert float(loss) == pytest.approx(float(reference), rel=1e-3) and float(loss) < 0.1


@pytest.mark.slow
def test_a_plain_lightning_run_stays_on_the_cpu(tmp_path):
    output = script_output(f"""
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)

            def training_step(self, x):
                return self.layer(x).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        trainer = lightning.Trainer(max_epochs=2, default_root_dir=r"{tmp_path}")
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 2), 4))
        print()
        print(trainer.strategy.root_device, trainer.global_step)
        """)
    assert output.splitlines()[-1] == "cpu 4"


@pytest.mark.slow
def test_with_quickmatch_alone_pipelines_use_the_device_and_trainer_does_not(tmp_path):
    output = script_output(
        f"""
        import sys
        sys.modules["torch_xla"] = None  # as if it were not installed
        import accelerate, quickmatch, transformers as hf

        name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        try:
            expected = hf.pipeline("text-classification", name, device="cpu")("What a film!")[0]
        except OSError:
            sys.exit(print("offline"))
        for placement in ({{"device": "xla"}}, {{"device_map": "xla"}}):
            quickmatch.metrics.clear()
            classify = hf.pipeline("text-classification", name, **placement)
            result = classify("What a film!")[0]
            assert result["label"] == expected["label"]
            assert abs(result["score"] - expected["score"]) < 1e-5
            print(classify.model.device.type, "ExecuteTime" in quickmatch.metrics.timings())
        print(hf.TrainingArguments(r"{tmp_path}").device, accelerate.Accelerator().device)
        """,
        timeout=600,
    )
    if output == "offline":
        pytest.skip("cannot download the model")
    assert output.splitlines() == ["xla True", "xla True", "cpu cpu"]


def test_trainer_gets_a_bad_labels_error_in_the_step_that_has_it(tmp_path):
    source = f"""
        import torch, transformers as hf

        config = hf.LlamaConfig(
            vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
        )
        rows = [dict(input_ids=[1, 2, 3, 0], labels=[1, 2, 3, -100]) for _ in range(8)]
        rows[5]["labels"] = [1, 2, 20, -100]

        class InOrder(hf.Trainer):
            def _get_train_sampler(self, *_):
                return torch.utils.data.SequentialSampler(rows)

            def compute_loss(self, *args, **kwargs):
                try:
                    return super().compute_loss(*args, **kwargs)
                except IndexError as error:
                    raise SystemExit(print(self.model.device.type, self.state.global_step, error))

        arguments = hf.TrainingArguments({str(tmp_path)!r}, per_device_train_batch_size=1)
        InOrder(hf.LlamaForCausalLM(config), arguments, train_dataset=rows).train()
    """
    assert script_output(source, fresh=True) == "xla 5 Target 20 is out of bounds."
