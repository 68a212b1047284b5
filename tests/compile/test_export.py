"""Exported models, run by JAX and compared with eager."""

import dataclasses
import itertools
import json
import os
import re
import shutil

import numpy
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import quickmatch
from support import ROOT, graphs_run, jax_on_cpu, script_output

SAMPLE = ROOT / "tests/data/export-1"


def run_in_jax(path, *inputs, weights=None):
    jax_on_cpu()
    results = quickmatch.Exported.load(path).to_jax(weights)(*(x.numpy() for x in inputs))
    return [torch.from_numpy(numpy.array(result)) for result in results]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.detach(), rtol=1e-4, atol=2e-4)


def small_gpt2():
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=4, initializer_range=0.2)
    return GPT2LMHeadModel(config).eval()


def test_resnet18_runs_in_jax(tmp_path):
    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    model(torch.randn(4, 3, 64, 64))  # gives the norms statistics of their own
    before = graphs_run()
    quickmatch.export(model.eval(), torch.empty(2, 3, 64, 64), tmp_path)
    assert graphs_run() == before
    images = torch.randn(2, 3, 64, 64)
    assert_close(run_in_jax(tmp_path, images)[0], model(images))


def assert_gpt2_runs_in_jax(model, path):
    tokens, mask = torch.randint(99, (2, 12)), torch.ones(2, 12, dtype=torch.int64)
    inputs = {"input_ids": tokens * 0, "attention_mask": mask, "use_cache": False}
    exported = quickmatch.export(model, inputs, path)
    assert [entry.name for entry in exported.results] == ["output.logits", "is_valid"]
    assert "lm_head.weight" not in exported.weights  # it is the embedding's
    mask[1, 4:7] = 0
    assert_close(run_in_jax(path, tokens, mask)[0], model(tokens, attention_mask=mask).logits)


def test_gpt2_runs_in_jax(tmp_path):
    assert_gpt2_runs_in_jax(small_gpt2(), tmp_path)


@pytest.mark.slow
def test_the_pretrained_gpt2_runs_in_jax(tmp_path):
    try:
        model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    assert_gpt2_runs_in_jax(model, tmp_path)


def test_a_model_with_no_weights_exports_and_takes_them_later(tmp_path):
    model, tokens = small_gpt2(), torch.randint(99, (1, 7))
    with torch.device("meta"):
        hollow = small_gpt2()
    example = quickmatch.placeholder((1, 7), torch.int64)
    exported = quickmatch.export(hollow, example, tmp_path)
    assert not exported.weights.keys() & model.state_dict().keys()
    with pytest.raises(ValueError, match=r"wte\.weight was exported with no value"):
        run_in_jax(tmp_path, tokens)
    assert_close(run_in_jax(tmp_path, tokens, weights=model.state_dict())[0], model(tokens).logits)

    hollow.load_state_dict(quickmatch.placeholders_like(hollow.state_dict()), assign=True)
    hollow.tie_weights()
    assert quickmatch.export(hollow, example, tmp_path) == exported


def test_tensors_that_a_function_captures_are_saved_too(tmp_path):
    table = torch.arange(12.0).view(3, 4).to("xla")
    quickmatch.export(lambda x: {"sum": x + table.t()[1]}, torch.empty(3), tmp_path)
    assert run_in_jax(tmp_path, torch.ones(3))[0].tolist() == [2, 6, 10]


def test_a_bfloat16_model_on_the_device_runs_under_jit(tmp_path):
    jax = jax_on_cpu()
    model, x = nn.Linear(8, 3).bfloat16(), torch.randn(2, 8).bfloat16()
    expected = 2 * model(x).float()
    function = quickmatch.export(model.to("xla"), x, tmp_path).to_jax()
    doubled = jax.jit(lambda x: 2 * function(x)[0].astype("float32"))(x.float().numpy())
    torch.testing.assert_close(torch.tensor(doubled.tolist()), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (torch.linalg.eigvalsh, "_linalg_eigh"),
        (nn.BatchNorm1d(3), "changes its own state"),
        (lambda x: x if x.sum() > 0 else -x, "placeholder"),
        (lambda x: x + quickmatch.placeholder((3,)), "neither an input nor a weight"),
        (nn.Dropout(), "draws random numbers"),
        (lambda x: x + torch.randn_like(x), "draws random numbers"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), "draws random numbers"),
        (lambda x: None, "returns no tensor"),
    ],
)
def test_what_cannot_be_exported_says_why_and_writes_nothing(model, complaint, tmp_path):
    with pytest.raises((RuntimeError, ValueError), match=complaint):
        quickmatch.export(model, torch.eye(3), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_bad_index_is_reported(tmp_path):
    jax = jax_on_cpu()
    model, good, bad = nn.Embedding(5, 2), numpy.array([0, 4]), numpy.array([0, 5])
    exported = quickmatch.export(model, torch.tensor(good), tmp_path)
    function = exported.to_jax()
    for each in (function, jax.jit(function)):
        assert [result.tolist() for result in each(good)] == [model.weight[good].tolist()]
    with pytest.raises(IndexError, match="out of range"):
        function(bad)
    with pytest.raises(Exception, match="out of range"):
        jax.block_until_ready(jax.jit(function)(bad))

    check = dataclasses.replace(exported.results[1], role="output")
    rows, is_valid = dataclasses.replace(exported, results=(exported.results[0], check)).to_jax()(
        bad
    )
    assert numpy.isnan(rows).all() and not is_valid


@pytest.mark.parametrize("name", ["manifest.json", "module.mlir", "weights.safetensors"])
def test_a_damaged_file_is_refused_by_its_name(name, tmp_path):
    quickmatch.export(nn.Linear(3, 2), torch.ones(7, 3), tmp_path)
    whole = (tmp_path / name).read_bytes()
    position = len(whole) - 1 if name == "weights.safetensors" else whole.index(b"7")
    flipped = bytearray(whole)
    flipped[position] ^= 1
    for damaged in (flipped, whole[: len(whole) // 2], b""):
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{name} is (damaged|not the manifest)"):
            quickmatch.Exported.load(tmp_path)


def test_an_export_that_dies_at_any_rename_leaves_the_old_one_or_the_new(tmp_path, monkeypatch):
    old = quickmatch.export(nn.Linear(3, 2), torch.ones(3), tmp_path / "old")
    new = quickmatch.export(nn.Linear(4, 5), torch.ones(4), tmp_path / "new")
    shutil.copytree(tmp_path / "old", tmp_path / "live")
    rename, moments = os.replace, itertools.count()

    def copy_and_rename(source, target):
        shutil.copytree(tmp_path / "live", tmp_path / f"died-{next(moments)}")
        rename(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", copy_and_rename)
        new.save(tmp_path / "live")

    def assert_holds(path, expected):
        loaded = quickmatch.Exported.load(path)
        assert (loaded.stablehlo, loaded.arguments) == (expected.stablehlo, expected.arguments)
        torch.testing.assert_close(loaded.weights, expected.weights, rtol=0, atol=0)

    renames = next(moments)
    assert renames > 1
    for moment in range(renames):
        assert_holds(tmp_path / f"died-{moment}", new if moment else old)
        old.save(tmp_path / f"died-{moment}")
        assert_holds(tmp_path / f"died-{moment}", old)
    assert sorted(os.listdir(tmp_path / "live")) == sorted(os.listdir(tmp_path / "new"))


def test_version_1_of_the_format_still_loads():
    # relu(x @ [[1, 2], [-3, 4]].T + [0.5, -1])
    assert run_in_jax(SAMPLE, torch.tensor([[2.0, 1.0]]))[0].tolist() == [[4.5, 0.0]]


@pytest.mark.parametrize("version", [1, 2])
def test_each_older_format_still_runs(version):
    (result,) = run_in_jax(ROOT / f"tests/data/export-{version}", torch.tensor([[2.0, 1.0]]))
    assert result.tolist() == [[4.5, 0.0]]


def test_a_newer_format_is_refused_by_its_version(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps({"format": "quickmatch-export", "version": 4}))
    with pytest.raises(ValueError, match=r"has version 4 .* only up to version 3"):
        quickmatch.Exported.load(tmp_path)
    manifest.write_text("[]")
    with pytest.raises(ValueError, match="not the manifest of an export"):
        quickmatch.Exported.load(tmp_path)


@pytest.mark.slow
def test_the_documented_loader_needs_only_jax():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pjrt.md").read_text(), re.DOTALL)
    loader = next(block for block in blocks if "compile_and_load" in block)
    source = f"""import numpy, pathlib, sys
path, inputs = pathlib.Path({str(SAMPLE)!r}), [numpy.float32([[2, 1]])]
{loader}
print(results[0].tolist(), "torch" in sys.modules)"""
    assert script_output(source, fresh=True, JAX_PLATFORMS="cpu") == "[[4.5, 0.0]] False"


def test_an_exported_program_becomes_a_callable_with_stablehlo(tmp_path):
    from torch_xla.stablehlo import exported_program_to_stablehlo

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.shift = nn.Linear(4, 3), torch.randn(3)

        def forward(self, x, *, scale):
            y = self.linear(x.to(torch.float32)) * scale + torch.arange(3, device=x.device)
            return {"y": y + self.shift + torch.tensor([1.0, 2.0, 3.0])}

    model, x, scale = Model(), torch.randn(2, 4).double(), torch.randn(2, 1)
    program = torch.export.export(model, (x * 0,), {"scale": scale * 0})
    converted = exported_program_to_stablehlo(program)
    expected = model(x, scale=scale)["y"]
    assert "stablehlo.dot_general" in converted.get_stablehlo_text()
    assert_close(converted(x, scale=scale)["y"], expected)
    assert_close(program.module()(x, scale=scale)["y"], expected)
    converted.save(tmp_path)
    assert_close(run_in_jax(tmp_path, x, scale)[0], expected)
