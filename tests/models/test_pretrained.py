"""Pretrained models, loaded by name and unmodified, on real sentences and a real picture."""

from functools import partial
from pydoc_data.topics import topics

import pytest
import timm
import torch
from matplotlib import cbook
from PIL import Image
from test_quantization import TORCHAO
from torchao.quantization import quantize_
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import quickmatch  # noqa: F401
from examples import chat, paged_decoding, semantic_search

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(load, name, **options):
    try:
        return load(name, **options)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {str(error).splitlines()[0]}")


@torch.no_grad()
def on_device_as_in_eager(model, run):
    expected = run(model, "cpu")
    actual = run(model.to("xla"), "xla")
    assert actual.device.type == "xla"
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)
    return actual.cpu()


def test_minilm_embeds_a_padded_batch_of_sentences():
    tokenizer = download(AutoTokenizer.from_pretrained, semantic_search.MODEL)
    batch = tokenizer(semantic_search.SENTENCES, padding=True, return_tensors="pt")
    assert not batch["attention_mask"].all()
    on_device_as_in_eager(
        download(AutoModel.from_pretrained, semantic_search.MODEL),
        lambda model, device: model(**batch.to(device)).last_hidden_state,
    )


def test_the_search_example_finds_the_answer(monkeypatch, capsys):
    download(AutoModel.from_pretrained, semantic_search.MODEL)
    monkeypatch.setattr("sys.argv", ["semantic_search.py", "How do I make bread?"])
    semantic_search.main()
    assert "Knead the dough" in capsys.readouterr().out.splitlines()[1]


def test_distilgpt2_predicts_the_next_word():
    name = "distilbert/distilgpt2"
    tokenizer = download(AutoTokenizer.from_pretrained, name)
    batch = tokenizer("He was elected President of the United", return_tensors="pt")
    logits = on_device_as_in_eager(
        download(AutoModelForCausalLM.from_pretrained, name),
        lambda model, device: model(**batch.to(device)).logits,
    )
    assert tokenizer.decode(logits[0, -1].argmax()) == " States"


def test_resnet18_recognizes_a_photograph():
    model = download(timm.create_model, "hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    # The US Navy's portrait of Grace Hopper, which is in the public domain.
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as photograph:
        pixels = prepare(photograph)[None]
    logits = on_device_as_in_eager(model, lambda model, device: model(pixels.to(device)))
    describe = timm.data.ImageNetInfo().index_to_description
    assert "military uniform" in [describe(index) for index in logits[0].topk(3).indices.tolist()]


def test_paged_decoding_gives_the_tokens_of_generate():
    tokenizer = download(AutoTokenizer.from_pretrained, paged_decoding.MODEL)
    model = download(AutoModelForCausalLM.from_pretrained, paged_decoding.MODEL)
    prompts = tokenizer(paged_decoding.PROMPTS).input_ids
    expected = [
        model.generate(torch.tensor([each]), max_new_tokens=20, eos_token_id=None)[0, -20:].tolist()
        for each in prompts
    ]
    model.set_attn_implementation(paged_decoding.ATTENTION)
    assert paged_decoding.decode(model.to("xla"), prompts, 20) == expected


@pytest.mark.parametrize("options", [[], ["--quantize", "int8"]])
def test_the_chat_example_answers_and_reports_its_speed(options, monkeypatch, capsys):
    download(AutoModelForCausalLM.from_pretrained, chat.MODEL)
    question = "What is the capital of France?"
    monkeypatch.setattr("sys.argv", ["chat.py", question, "--tokens", "12", *options])
    chat.main()
    printed = capsys.readouterr()
    assert "Paris" in printed.out
    assert printed.err.endswith(" a second\n")


def similarities(model, device):
    tokenizer = download(AutoTokenizer.from_pretrained, semantic_search.MODEL)
    batch = tokenizer(semantic_search.SENTENCES, padding=True, return_tensors="pt").to(device)
    tokens = model(**batch).last_hidden_state.float() * batch["attention_mask"][..., None]
    embeddings = torch.nn.functional.normalize(tokens.sum(1))
    return (embeddings @ embeddings.T).cpu()


def perplexity(model, device, windows):
    tokenizer = download(AutoTokenizer.from_pretrained, SMOLLM)
    text = " ".join(" ".join(topics.values()).split())[:100_000]
    tokens = tokenizer(text, return_tensors="pt")["input_ids"][0, : windows * 256].to(device)
    losses = [model(each, labels=each).loss.cpu() for each in tokens.view(windows, 1, 256)]
    return torch.stack(losses).mean().exp()


def quick_int_mm(a, b, original=torch._int_mm):
    """The same integers. Without VNNI, eager's own kernel would take a quarter of an hour."""
    return original(a, b) if a.is_xla else (a.double() @ b.double()).int()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "int4", "int8 dynamic", "int4 dynamic"])
@torch.no_grad()
def test_quantized_models_score_within_a_hundredth_of_eager(scheme, monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", quick_int_mm)
    # With quantized activations, any change of rounding moves one window's perplexity by about 2%,
    # as between eager's own implementations of attention.
    over_enough_text = partial(perplexity, windows=64 if "dynamic" in scheme else 2)
    for load, name, score, tolerances in [
        (AutoModel, semantic_search.MODEL, similarities, {"rtol": 0, "atol": 0.01}),
        (AutoModelForCausalLM, SMOLLM, over_enough_text, {"rtol": 0.01, "atol": 0}),
    ]:
        model = download(load.from_pretrained, name, dtype=torch.bfloat16)
        quantize_(model, TORCHAO[scheme]())
        expected = score(model, "cpu")
        actual = score(model.to("xla"), "xla")
        print(scheme, name, (actual - expected).abs().max(), expected.max())
        torch.testing.assert_close(actual, expected, **tolerances)
