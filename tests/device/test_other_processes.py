"""Tensors pass to other processes as copies, and to other libraries through DLPack."""

import numpy
import pytest
import torch

from support import script_output


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_pending_views_pass_through_a_pool(start):
    source = f"""
        import multiprocessing, torch, quickmatch

        x = torch.arange(6.0).to("xla") + 1
        with multiprocessing.get_context({start!r}).Pool(1) as pool:
            result = pool.apply_async(torch.mul, (x[1::2], x[:3])).get(100)
        print(result.device, result.tolist())
    """
    assert script_output(source) == "xla:0 [2.0, 8.0, 18.0]"


def test_a_queue_keeps_parameters_and_ties():
    source = """
        import multiprocessing, torch, quickmatch

        weight = torch.nn.Parameter(torch.zeros(3, dtype=torch.bfloat16).to("xla"))
        queue = multiprocessing.Queue()
        queue.put((weight, weight.detach()[1:], torch.empty(0, 2).to("xla")))
        whole, part, empty = queue.get(timeout=100)
        part += 1
        print(type(whole).__name__, whole.requires_grad, whole.tolist(), [*empty.shape])
    """
    assert script_output(source) == "Parameter True [0.0, 1.0, 1.0] [0, 2]"


def test_a_data_loaders_workers_collate_device_tensors():
    source = """
        import torch, quickmatch
        from torch.utils.data import DataLoader, TensorDataset

        rows = TensorDataset(torch.arange(8.0).view(4, 2).to("xla") * 2)
        print([(x.device.type, x.sum().item()) for (x,) in DataLoader(rows, 2, num_workers=2)])
    """
    assert script_output(source) == "[('xla', 12.0), ('xla', 44.0)]"


def test_sharing_memory_is_refused():
    model = torch.nn.Linear(2, 2).to("xla")
    with pytest.raises(RuntimeError, match="processes cannot share"):
        model.share_memory()
    assert not model.weight.is_shared()


def test_dlpack_aliases_the_tensor_unless_a_copy_is_asked_for():
    x = torch.arange(6.0).view(2, 3).to("xla").T + 1
    copied, shared = numpy.from_dlpack(x, copy=True), numpy.from_dlpack(x)
    x.neg_()
    assert shared.tolist() == x.tolist() == (-copied).tolist()
