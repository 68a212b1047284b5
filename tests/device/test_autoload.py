"""The device works with no import of Quickmatch, through PyTorch's entry point for backends."""

import pytest
import torch

from support import script_output

FIRST_USES = [
    "torch.arange(3.0, device='xla')",
    "torch.arange(3.0).to('xla')",
    "torch.tensor([0.0, 1.0, 2.0], device='xla:0')",
    "torch.load(path, map_location='xla')",
    "list(ThreadPoolExecutor(4).map(lambda x: x.to('xla'), [torch.arange(3.0)] * 8))[-1]",
]


@pytest.mark.parametrize("first_use", FIRST_USES)
def test_the_first_use_of_the_device_imports_quickmatch(first_use, tmp_path):
    torch.save(torch.arange(3.0), tmp_path / "x.pt")
    source = f"""
        import sys, torch
        from concurrent.futures import ThreadPoolExecutor

        path = {str(tmp_path / "x.pt")!r}
        assert "quickmatch" not in sys.modules
        x = ({first_use}).requires_grad_()
        x.square().sum().backward()
        print(x.device, x.grad.tolist())
    """
    assert script_output(source) == "xla:0 [0.0, 2.0, 4.0]"


def test_a_program_that_never_uses_the_device_does_not_load_it():
    source = """
        import io, sys, torch

        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        torch.save(model.state_dict(), file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()))
        assert not hasattr(torch, "xla") and not torch.accelerator.is_available()
        print(*sorted(name for name in sys.modules if "quickmatch" in name))
    """
    assert script_output(source) == "quickmatch_autoload quickmatch_autoload._stub"
