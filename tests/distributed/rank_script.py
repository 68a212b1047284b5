"""A user's training script, for the tests of launchers: rank_script.py DIRECTORY WHAT."""

import json
import os
import signal
import sys
from pathlib import Path

import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from quickmatch import distributed

IMPORTED_AS = xr.global_ordinal()


def listening_addresses(pid):
    links = [os.path.realpath(entry) for entry in Path(f"/proc/{pid}/fd").iterdir()]
    tables = [Path(f"/proc/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.open()]
    own = [row for row in rows if any(link.endswith(f"socket:[{row[9]}]") for link in links)]
    return [row[1].partition(":")[0] for row in own if row[3] == "0A"]


def describe(index, directory):
    total = xm.all_reduce("sum", torch.ones(1, device=torch_xla.device())).item()
    facts = {
        "place": [index, IMPORTED_AS, xr.world_size(), total],
        "threads": torch.get_num_threads(),
        "listening": listening_addresses(os.getpid()) + listening_addresses(os.getppid()),
    }
    (directory / f"facts-{index}").write_text(json.dumps(facts))
    leave_pending(index, directory)


def leave_pending(index, directory):
    """Rank 0 gets its result only if the others run theirs on the way out."""
    total = xm.all_reduce("sum", torch.ones(1 << 20, device="xla"))
    if xr.global_ordinal() == 0 and directory.is_dir():
        (directory / "total").write_text(str(total[-1].item()))


def train(index, directory):
    """Trains until step 50, with a checkpoint at step 5. `pause` and `crash` stop it at step 8."""
    import ranks

    model, rank = ranks.Classifier("xla"), xr.global_ordinal()
    optimizer = distributed.ZeroOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    is_resumed = (directory / "checkpoint.json").exists()
    start = distributed.load_checkpoint(directory, model, optimizer) if is_resumed else 0
    for step in range(start, 50):
        if step == 5 and not is_resumed:
            distributed.save_checkpoint(directory, model, optimizer, step)
        if step == 8 and rank == 1 and not is_resumed and (directory / "crash").exists():
            signal.raise_signal(signal.SIGKILL)
        while step == 8 and (directory / "pause").exists():
            xm.rendezvous("pause")
            (directory / f"paused-{rank}").write_text(str(os.getpid()))
        ranks.train(model, optimizer, [step])
    place = [start, xr.host_index(), index]
    torch.save([place, ranks.weights(model)], directory / f"result-{rank}")


if __name__ == "__main__":
    directory, what = Path(sys.argv[1]), sys.argv[2]
    if what == "leave_pending_unlaunched":
        leave_pending(0, directory)
    else:
        torch_xla.launch(globals()[what], (directory,))
