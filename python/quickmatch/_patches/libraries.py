"""Patches of Hugging Face's libraries, Lightning and torchao."""

import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quickmatch import _subclass_replay
from quickmatch._after_import import after_import
from quickmatch._patches.table import row, wraps

# What `give_accelerate_a_local_rank` has added to the environment.
_invented_variables: set[str] = set()


@row(
    "kernels._internals.layer.kernelize._validate_device_type",
    "transformers asks the `kernels` package for faster layers whenever a model is loaded or "
    "changes mode, and `kernels` raises on a device that it does not list. It has no layers for "
    "this device, so the model keeps its own.",
)
def pass_hub_kernels_device_check() -> None:
    def patch(module: Any) -> None:
        if hasattr(module, "_validate_device_type"):
            wraps(module, "_validate_device_type")(
                lambda original, name: None if name == "xla" else original(name)
            )

    after_import("kernels._internals.layer.kernelize", patch)


@row(
    "accelerate.state.PartialState",
    "Except on TPUs, accelerate reads its local rank from the environment. Without LOCAL_RANK, a "
    "single process is not the main process, and `accelerator.print` prints nothing.",
    on_import=False,
)
def give_accelerate_a_local_rank(local_rank: int) -> None:
    if "accelerate.state" in sys.modules and "LOCAL_RANK" not in os.environ:
        os.environ["LOCAL_RANK"] = str(local_rank)
        _invented_variables.add("LOCAL_RANK")


@row(
    "accelerate.state.PartialState",
    "accelerate and transformers take the device whenever torch_xla is installed, even when they "
    "are asked for the CPU.",
)
def stay_on_the_cpu_when_asked() -> None:
    # Each library's module that looks for torch_xla, its switch, and that switch's value for off.
    switches = [
        ("accelerate.utils.imports", "_torch_xla_available", False),
        ("transformers.utils.import_utils", "USE_TORCH_XLA", "0"),
    ]
    usual: dict[str, Any] = {}

    def patch(module: Any) -> None:
        @wraps(module.PartialState, "__init__")
        def _(original: Callable[..., None], self: Any, cpu: bool = False, **kwargs: Any) -> None:
            for name, switch, off in [] if self._shared_state else switches:
                if hasattr(library := sys.modules.get(name), switch):
                    on = usual.setdefault(name, getattr(library, switch))
                    setattr(library, switch, off if cpu else on)
                    library.is_torch_xla_available.cache_clear()  # type: ignore[union-attr]
            while cpu and not self._shared_state and _invented_variables:
                os.environ.pop(_invented_variables.pop(), None)  # or it would look for other ranks
            original(self, cpu, **kwargs)

    after_import("accelerate.state", patch)


@row(
    "transformers.Trainer._wrap_model and TrainingArguments._process_fsdp_args",
    "On this device Trainer has only PyTorch/XLA's FSDP, which it does not choose by itself. With "
    "that it puts off making its optimizer, and then never does.",
)
def let_trainer_shard() -> None:
    def patch_arguments(module: Any) -> None:
        def prefer_xla(original: Callable[..., Any], self: Any) -> Any:
            if self.fsdp and module.is_torch_xla_available() and not self.use_cpu:
                given = self.fsdp_config or {}
                given = json.loads(Path(given).read_bytes()) if isinstance(given, str) else given
                self.fsdp_config = {"xla": True, **given}
            return original(self)

        if hasattr(module.TrainingArguments, "_process_fsdp_args"):  # another release lacks it
            wraps(module.TrainingArguments, "_process_fsdp_args")(prefer_xla)

    def patch_trainer(module: Any) -> None:
        @wraps(module.Trainer, "_wrap_model")
        def _(
            original: Callable[..., Any], self: Any, model: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if self.is_fsdp_xla_enabled and type(model).__module__.startswith("torch_xla."):
                return model
            wrapped = original(self, model, *args, **kwargs)
            if self.is_fsdp_xla_enabled and wrapped is not model and self.optimizer is None:
                self.create_optimizer()
            return wrapped

    after_import("transformers.training_args", patch_arguments)
    after_import("transformers.trainer", patch_trainer)


@row(
    "lightning.pytorch.trainer.connectors.accelerator_connector._AcceleratorConnector",
    "Lightning's own XLA accelerator counts TPU chips. For an accelerator from elsewhere, it "
    "chooses a strategy for the CPU and autocast for CUDA.",
)
def register_with_lightning() -> None:
    def patch(module: Any) -> None:
        package = module.__name__.partition(".trainer")[0]
        ours = importlib.import_module("quickmatch._frameworks.lightning")
        accelerator = ours.accelerator_class(package)
        single, parallel = ours.strategy_classes(package)
        module.AcceleratorRegistry.register("xla", accelerator, "Quickmatch's device")
        module.StrategyRegistry.register("quickmatch", single)
        module.StrategyRegistry.register("quickmatch_ddp", parallel)

        @wraps(module._AcceleratorConnector, "_choose_strategy")
        def _(original: Callable[..., Any], self: Any) -> Any:
            if not isinstance(self.accelerator, accelerator):
                return original(self)
            is_parallel = self._num_nodes_flag * len(self._parallel_devices) > 1
            return "quickmatch_ddp" if is_parallel else "quickmatch"

        @wraps(module._AcceleratorConnector, "_check_and_init_precision")
        def _(original: Callable[..., Any], self: Any) -> Any:
            is_mixed = self._precision_flag in ("16-mixed", "bf16-mixed")
            if not isinstance(self.accelerator, accelerator) or not is_mixed:
                return original(self)
            scaler = torch.amp.GradScaler("xla") if self._precision_flag == "16-mixed" else None
            return module.MixedPrecision(self._precision_flag, "xla", scaler)

    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.connectors.accelerator_connector", patch)


@row(
    "transformers.generation.continuous_batching.continuous_api.ContinuousBatchingManager",
    "It has paged attention only for GPUs, and takes this device's memory for a GPU's own.",
)
def page_continuous_batches() -> None:
    def patch(module: Any) -> None:
        manager = module.ContinuousBatchingManager
        if not hasattr(manager, "switch_to_cb_friendly_attn"):  # another release of transformers
            return

        def integration() -> Any:
            return importlib.import_module("quickmatch._frameworks.continuous_batching")

        @wraps(manager, "switch_to_cb_friendly_attn")
        def _(original: Callable[..., None], self: Any, model: Any, *args: Any) -> None:
            if model.device.type != "xla" or model.config._attn_implementation != "sdpa":
                return original(self, model, *args)
            model.set_attn_implementation(integration().ATTENTION)
            self._original_attn_impl = "sdpa"

        @wraps(manager, "__init__")
        def _(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if self.model.device.type == "xla":
                given = inspect.signature(original).bind(self, *args, **kwargs).arguments
                requested, hints = given["continuous_batching_config"], given.get("workload_hints")
                integration().size_cache(self, requested, hints)

    after_import("transformers.generation.continuous_batching.continuous_api", patch)


@row(
    "transformers.cli.serving.model_manager.set_torch_threads_for_serving",
    "`transformers serve` leaves PyTorch one thread on any device but the CPU, and this device's "
    "kernels run on those threads.",
)
def serve_with_all_threads() -> None:
    def patch(module: Any) -> None:
        if hasattr(module, "set_torch_threads_for_serving"):
            wraps(module, "set_torch_threads_for_serving")(
                lambda original, device: None if device.type == "xla" else original(device)
            )

    after_import("transformers.cli.serving.model_manager", patch)


@row(
    "torchao.kernel.intmm.safe_int_mm",
    "It looks for fake tensors by printing its operand, which is a graph break in every layer, and "
    "it multiplies on the host unless the sizes are multiples of eight.",
)
def multiply_int8_on_the_device() -> None:
    def replace(intmm: Any) -> None:
        @wraps(intmm, "safe_int_mm")
        def _(original: Callable[..., Tensor], input: Tensor, mat2: Tensor) -> Tensor:
            if input.device.type == "xla" and input.dtype == mat2.dtype == torch.int8:
                return torch._int_mm(input, mat2)
            return original(input, mat2)

    after_import("torchao.kernel.intmm", replace)


@row(
    "torchao.quantization.Int8Tensor and IntxUnpackedToInt8Tensor",
    "Their `F.linear` makes up to thirty calls from Python, which take longer than its kernels.",
)
def replay_quantized_linear_layers() -> None:
    def replace(quantization: Any) -> None:
        linear = torch.nn.functional.linear
        for name in ("Int8Tensor", "IntxUnpackedToInt8Tensor"):
            # Another release of torchao may lack these, and must still import.
            subclass = getattr(quantization, name, None)
            handlers = getattr(subclass, "_TORCH_FN_TABLE", {}).get(subclass, {})
            if linear in handlers:
                handlers[linear] = _subclass_replay.replaying(handlers[linear])

    after_import("torchao.quantization", replace)
