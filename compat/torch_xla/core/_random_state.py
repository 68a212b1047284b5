"""The device's random state as one integer, as PyTorch/XLA has it.

The real state is the CPU generator's, which is far larger. So the integer is the seed until a
random number has been drawn. After that it is a hash of the state, and a table maps it back.
"""

import contextlib
import hashlib
from collections.abc import Iterator

import torch

MAX_REMEMBERED = 1024

_states: dict[int, torch.Tensor] = {}


def _name_of(state: torch.Tensor) -> int:
    seed = torch.initial_seed()
    if seed < 2**63 and torch.equal(state, torch.Generator().manual_seed(seed).get_state()):
        return seed
    return int.from_bytes(hashlib.blake2b(bytes(state.tolist()), digest_size=8).digest()) >> 1


def get_rng_state(device: torch.device | str | None = None) -> int:
    state = torch.get_rng_state()
    name = _name_of(state)
    _states.pop(name, None)
    _states[name] = state
    if len(_states) > MAX_REMEMBERED:
        del _states[next(iter(_states))]
    return name


def set_rng_state(seed: int, device: torch.device | str | None = None) -> None:
    """Goes back to a state that `get_rng_state` gave. Any other number is a seed.

    In another process, first restore the CPU's state with `torch.set_rng_state`, as Trainer does.
    """
    seed = int(seed)
    if seed in _states:
        torch.set_rng_state(_states[seed])
    elif seed != _name_of(torch.get_rng_state()):
        torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def fork_rng(device: torch.device | str | None = None, enabled: bool = True) -> Iterator[None]:
    with torch.random.fork_rng(devices=[], enabled=enabled):
        yield
