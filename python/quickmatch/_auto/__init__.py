"""Runs a program that was written for the CPU or for CUDA on the device, with no edit.

A TorchFunctionMode puts new tensors on the device (`placement`), and lets them meet those that
stay on the host (`mixing`). `hooks`, `steps` and `stand_ins` cover what no mode sees, and `cuda`
a GPU. `bailout` ends all this for a program that is too small to gain.
"""

from quickmatch._auto import cuda, hooks, mode, no_dynamo, stand_ins, steps
from quickmatch._auto.placement import state


def enable(has_cuda: bool = False) -> None:
    """For the rest of the process. With `has_cuda`, the program is told that there is a GPU."""
    if state.is_enabled:
        return
    state.is_enabled = True
    hooks.install()
    no_dynamo.install()
    steps.install()
    stand_ins.install()
    cuda.install(has_cuda)
    mode.start()
