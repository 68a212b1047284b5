"""A large tensor copied from the device is in our allocator's memory, yet is an ordinary one."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch

EXPECTED = torch.arange(1 << 18, dtype=torch.float32)


@pytest.fixture
def copied():
    return (EXPECTED.to("xla") * 1).cpu()


def test_it_can_grow_and_be_shared(copied):
    copied.resize_(2 * len(EXPECTED))
    assert torch.equal(copied[: len(EXPECTED)], EXPECTED)
    assert copied.share_memory_().is_shared()
    assert torch.equal(copied[: len(EXPECTED)], EXPECTED)


def test_it_can_be_pickled_and_copied(copied):
    copies = [pickle.loads(pickle.dumps(copied)), copy.deepcopy(copied), torch._lazy_clone(copied)]
    copied.zero_()
    assert all(torch.equal(each, EXPECTED) for each in copies)


def test_a_numpy_view_keeps_its_memory_from_being_reused():
    array = EXPECTED.to("xla").cpu().numpy()
    zeros = torch.zeros_like(EXPECTED, device="xla").cpu()
    assert np.array_equal(array, EXPECTED.numpy())
    assert not zeros.any()


def test_a_forked_child_has_a_private_copy(copied):
    array, expected = copied.numpy(), EXPECTED.numpy()
    child = os.fork()
    if child == 0:
        is_intact = np.array_equal(array, expected)
        array[:] = 0
        os._exit(0 if is_intact else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(copied, EXPECTED)
