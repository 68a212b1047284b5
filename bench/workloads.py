"""What is timed: stock models with seeded weights, and two array programs. No downloads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision.models as vision
from torch import Tensor, nn
from transformers import (
    BertConfig,
    BertModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

VOCABULARY = 8000
ADAMW = partial(torch.optim.AdamW, lr=1e-4)
MOMENTUM = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)

SIZES: dict[str, dict[str, Any]] = {  # those of SmolLM2 and of TinyLlama
    "135M": {
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
    "1.1B": {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
}

Batch = tuple[Tensor, ...]


@dataclass(frozen=True)
class Workload:
    module: Callable[
        [], nn.Module
    ]  # maps a batch to one tensor: the loss, if there is an optimizer
    batch: Callable[[], Batch]
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    dtype: torch.dtype = torch.float32
    is_int8: bool = False  # its linear layers have int8 weights, and quantize their activations

    @property
    def is_narrow(self) -> bool:
        return self.is_int8 or self.dtype != torch.float32

    def instantiate(self) -> nn.Module:
        module = self.in_float32().to(self.dtype)
        if self.is_int8:
            from torchao import quantization

            quantization.quantize_(module, quantization.Int8DynamicActivationInt8WeightConfig())
        return module

    def in_float32(self) -> nn.Module:
        """The same weights in every process, with no bias at zero and no scale at one."""
        torch.manual_seed(0)
        module = self.module()
        with torch.no_grad():
            for vector in (p for p in module.parameters() if p.dim() == 1):
                vector.add_(torch.empty_like(vector).uniform_(-0.1, 0.1))
            # Without statistics that fit, a deep network's activations vanish or overflow.
            if norms := [m for m in module.modules() if isinstance(m, nn.BatchNorm2d)]:
                for norm in norms:
                    norm.momentum = None if self.optimizer is None else norm.momentum
                module(*self.batch())
        return module.train(self.optimizer is not None)

    def batches(self) -> list[Batch]:
        torch.manual_seed(1)
        return [self.batch() for _ in range(3)]


class Wrapper(nn.Module):
    def __init__(self, build: Callable[..., nn.Module], **options: Any) -> None:
        super().__init__()
        self.inner = build(**options)


class Embeddings(Wrapper):
    def forward(self, text: Tensor) -> Tensor:
        return self.inner(input_ids=text)[0]


class NextWord(Wrapper):
    def forward(self, text: Tensor) -> Tensor:
        return self.inner(input_ids=text, attention_mask=torch.ones_like(text)).logits[:, -1]


class LanguageLoss(Wrapper):
    def forward(self, text: Tensor) -> Tensor:
        return self.inner(input_ids=text, labels=text).loss


class LabelLoss(Wrapper):
    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.inner(inputs), labels)


def bert(width: int, layers: int) -> nn.Module:
    return BertModel(
        BertConfig(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers)
    )


def gpt2() -> nn.Module:
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=256,
        n_layer=4,
        n_head=4,
        use_cache=False,
        bos_token_id=1,
        eos_token_id=2,
    )
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0.0  # so that engines can agree
    return GPT2LMHeadModel(config)


def llama() -> nn.Module:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def random_llama(size: str) -> Any:
    """Its weights repeat one stretch of noise, which is much quicker than drawing them all."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES[size], eos_token_id=None))
    noise = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) / 50).bfloat16()
    state: dict[str, torch.Tensor] = {}
    for name, blank in model.state_dict().items():
        values = noise.roll(len(state)).repeat(blank.numel() // len(noise) + 1)[: blank.numel()]
        state[name] = values.view(blank.shape) + (blank.dim() == 1)
    model.load_state_dict(state, assign=True)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model.eval().requires_grad_(False)


class LowRankAdapter(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.normal_(self.up.weight, std=0.01)  # as after a few steps: both get a gradient

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + 2 * self.up(self.down(x))


def llama_with_lora() -> nn.Module:
    model = llama().requires_grad_(False)
    for name, module in list(model.named_modules()):
        if name.endswith(("q_proj", "v_proj")):
            model.set_submodule(name, LowRankAdapter(module))
    return model


def perceptron() -> nn.Module:
    hidden = [layer for size in (784, 512) for layer in (nn.Linear(size, 512), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(512, 10))


class NormalizedLSTM(nn.Module):
    """Written out step by step, as research code is: hundreds of small operations."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.cell = nn.Sequential(nn.Linear(2 * size, 4 * size), nn.LayerNorm(4 * size))
        self.classify = nn.Linear(size, 10)

    def forward(self, steps: Tensor) -> Tensor:
        state = memory = steps.new_zeros(steps.shape[1:])
        for step in steps.unbind():
            write, keep, update, read = self.cell(torch.cat((step, state), -1)).chunk(4, -1)
            memory = torch.sigmoid(keep) * memory + torch.sigmoid(write) * torch.tanh(update)
            state = torch.sigmoid(read) * torch.tanh(memory)
        return self.classify(state)


class Gravity(nn.Module):
    """Each body's acceleration towards all the others."""

    def forward(self, places: Tensor, masses: Tensor) -> Tensor:
        towards = places.unsqueeze(0) - places.unsqueeze(1)
        softened = (towards * towards).sum(2, keepdim=True) + 0.01
        return (masses.unsqueeze(1) * softened.pow(-1.5) * towards).sum(1)


class Diffusion(nn.Module):
    """Four explicit steps of the heat equation, in place, with the border held fixed."""

    def forward(self, start: Tensor) -> Tensor:
        heat = start.clone()
        for _ in range(4):
            vertical = heat[:-2, 1:-1] + heat[2:, 1:-1]
            horizontal = heat[1:-1, :-2] + heat[1:-1, 2:]
            # ONNX's exporter would miss a write through a view that was taken earlier.
            heat[1:-1, 1:-1] += (vertical + horizontal - 4 * heat[1:-1, 1:-1]) * 0.2
        return heat


def text(*shape: int) -> Callable[[], Batch]:
    return lambda: (torch.randint(VOCABULARY, shape),)


def noise(*shapes: tuple[int, ...]) -> Callable[[], Batch]:
    return lambda: tuple(torch.rand(shape) for shape in shapes)


def labelled(count: int, *shape: int) -> Callable[[], Batch]:
    return lambda: (torch.randn(shape), torch.randint(10, (count,)))


MINILM = partial(Embeddings, bert, width=384, layers=6)
WORKLOADS = {
    "resnet50-infer": Workload(vision.resnet50, noise((1, 3, 224, 224))),
    "mobilenet3-infer": Workload(vision.mobilenet_v3_large, noise((4, 3, 224, 224))),
    "bert-infer": Workload(partial(Embeddings, bert, width=768, layers=12), text(1, 128)),
    "minilm-infer": Workload(MINILM, text(8, 64)),
    "llama-infer": Workload(partial(NextWord, llama), text(1, 512)),
    "minilm-bf16-infer": Workload(MINILM, text(8, 64), dtype=torch.bfloat16),
    "llama-bf16-infer": Workload(partial(NextWord, llama), text(1, 512), dtype=torch.bfloat16),
    "minilm-int8-infer": Workload(MINILM, text(8, 64), is_int8=True),
    "llama-int8-infer": Workload(partial(NextWord, llama), text(1, 512), is_int8=True),
    "gravity": Workload(Gravity, noise((2048, 3), (2048,))),
    "diffusion": Workload(Diffusion, noise((1024, 1024))),
    "mlp-train": Workload(partial(LabelLoss, perceptron), labelled(64, 64, 784), ADAMW),
    "recurrent-train": Workload(
        partial(LabelLoss, NormalizedLSTM, size=128), labelled(32, 24, 32, 128), ADAMW
    ),
    "resnet18-train": Workload(
        partial(LabelLoss, vision.resnet18, num_classes=10), labelled(16, 16, 3, 64, 64), MOMENTUM
    ),
    "gpt2-train": Workload(partial(LanguageLoss, gpt2), text(8, 128), ADAMW),
    "llama-train": Workload(partial(LanguageLoss, llama), text(4, 256), ADAMW),
    "llama-lora-train": Workload(partial(LanguageLoss, llama_with_lora), text(4, 256), ADAMW),
}
