"""Records an FX graph once for each set of input shapes, and then replays it as a single call."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from quickmatch import _C, _sites

MAX_RECORDINGS = 64  # of one graph with dynamic shapes

_AT_ABSOLUTE_OFFSETS = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")
_STORAGE_MUTATIONS = ("set_", "resize_", "resize_storage_bytes_")
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "quickmatch_distributed")
_PLAIN_HIGHER_ORDER = (
    "auto_functionalized",
    "auto_functionalized_v2",
    "flex_attention",
    "flex_attention_backward",
)


class _Recorded(NamedTuple):
    recording: _C.CapturedFunction
    results: list[Any]  # with None in place of each tensor
    tensor_indices: list[int]


@dataclasses.dataclass
class _CacheEntry:
    """What is known about the graph for one set of input shapes."""

    recorded: _Recorded | None = None
    failures: int = 0


class _Interpreter(fx.Interpreter):
    """Tags each operation with the source line that it was traced from, for explain()."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.sites = {node: self._site(node) for node in module.graph.nodes}

    @staticmethod
    def _site(node: fx.Node) -> int:
        is_backward = node.meta.get("partitioner_tag") == "is_backward"
        site = _sites.of_traceback(node.stack_trace or "", is_backward)
        return _sites.number_of(site) if site.lines else -1

    def run_node(self, n: fx.Node) -> Any:
        _C.pin_site(self.sites[n])
        try:
            return super().run_node(n)
        finally:
            _C.pin_site(-1)


def uses_offsets(module: fx.GraphModule) -> bool:
    """Whether the graph depends on its tensors' storage offsets."""
    targets = (node.target for node in module.graph.nodes)
    operators = (each for each in targets if isinstance(each, torch._ops.OpOverload))
    return any(each.overloadpacket.__name__ in _AT_ABSOLUTE_OFFSETS for each in operators)


def _is_replayable(node: fx.Node) -> bool:
    """Whether the node has no effect other than recorded operations, which a replay repeats."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target.name() in _PLAIN_HIGHER_ORDER
    if isinstance(node.target, torch._ops.OpOverload):
        name = node.target.overloadpacket.__name__
        return node.target.namespace not in _COLLECTIVES and name not in _STORAGE_MUTATIONS
    return True


class Replayer:
    """Runs a graph whose tensors are all on the device."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.uses_offsets = uses_offsets(module)
        self.can_record = all(map(_is_replayable, module.graph.nodes))
        self.entry_for = functools.lru_cache(MAX_RECORDINGS)(lambda key: _CacheEntry())
        self.interpreter: _Interpreter | None = None
        self.non_tensor_indices: list[int] = []  # of the arguments that are not tensors

    def __call__(self, boxed: list[Any]) -> Sequence[Any]:
        arguments = boxed.copy()
        boxed.clear()  # frees the saved activations before the graph runs
        if self.interpreter is None:
            self._prepare(arguments)
        if not self.can_record:
            return self.module(*arguments)

        tensors = arguments
        if self.non_tensor_indices:
            tensors = [each for each in arguments if isinstance(each, Tensor)]
        if self.uses_offsets and any(tensor.storage_offset() for tensor in tensors):
            return self.module(*arguments)
        key = (
            _C.CapturedFunction.key(tensors),
            *[arguments[index] for index in self.non_tensor_indices],
        )
        entry = self.entry_for(key)
        if entry.recorded is None:
            return self._first_call(entry, arguments, tensors)
        return self._replay(entry.recorded, arguments, tensors)

    def _prepare(self, arguments: list[Any]) -> None:
        """Moves constants to the device. It runs at the first call, when tensors are not fake."""
        for owner in self.module.modules():
            if not isinstance(owner, fx.GraphModule):
                continue
            for node in owner.graph.find_nodes(op="get_attr"):
                path, _, name = node.target.rpartition(".")
                constant = getattr(owner.get_submodule(path), name)
                if (
                    isinstance(constant, Tensor)
                    and constant.numel() == 1
                    and constant.dtype == torch.int64
                ):
                    # The compiler then knows the value, which is usually an index.
                    with owner.graph.inserting_before(node):
                        fill = list(constant.shape), constant.item()
                        like: dict[str, Any] = {"dtype": constant.dtype, "device": "xla"}
                        node.replace_all_uses_with(
                            owner.graph.call_function(torch.full, fill, like)
                        )
                elif isinstance(constant, Tensor):
                    setattr(owner.get_submodule(path), name, constant.to("xla"))
        self.non_tensor_indices = [
            n for n, each in enumerate(arguments) if not isinstance(each, Tensor)
        ]
        plain = (arguments[index] for index in self.non_tensor_indices)
        self.can_record &= all(isinstance(each, int | None) for each in plain)
        self.interpreter = _Interpreter(self.module)
        for node in self.module.graph.nodes:
            node.meta = {}  # a large model has tens of megabytes of fake tensors and stack traces

    def _replay(self, recorded: _Recorded, arguments: list[Any], tensors: list[Tensor]) -> Any:
        outputs = recorded.recording.replay(tensors)
        if outputs is None:
            return self.module(*arguments)  # raises at the call with the bad index
        if len(outputs) == len(recorded.results):
            return outputs
        results = recorded.results.copy()
        for index, output in zip(recorded.tensor_indices, outputs, strict=True):
            results[index] = output
        return results

    def _first_call(self, entry: _CacheEntry, arguments: list[Any], tensors: list[Tensor]) -> Any:
        # Some operators can be recorded only once they have run, so there is a second attempt.
        if entry.failures >= 2:
            return self.module(*arguments)
        try:
            entry.recorded = self._record(arguments, tensors)
        except Exception as error:
            reason = str(error).partition("\n")[0]
        else:
            return self._replay(entry.recorded, arguments, tensors)
        results = self.module(*arguments)  # raises eager's error, if that is what was wrong
        entry.failures += 1
        if entry.failures > 1:
            warnings.warn(f"this graph is recorded anew at each call: {reason}", stacklevel=1)
        return results

    def _record(self, arguments: list[Any], tensors: list[Tensor]) -> _Recorded:
        results: list[Any] = []

        def function(placeholders: list[Tensor]) -> list[Tensor]:
            supply = iter(placeholders)
            inputs = [next(supply) if isinstance(each, Tensor) else each for each in arguments]
            # An interpreter holds the values of a run, and threads may record at once.
            results.extend(copy.copy(self.interpreter).run(*inputs))  # type: ignore[union-attr]
            return [each for each in results if isinstance(each, Tensor)]

        recording = _C.CapturedFunction(tensors, function)
        indices = [index for index, each in enumerate(results) if isinstance(each, Tensor)]
        plain = [None if isinstance(each, Tensor) else each for each in results]
        return _Recorded(recording, plain, indices)
