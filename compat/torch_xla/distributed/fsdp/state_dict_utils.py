"""Joins the ranks' shards into the state dict of the model as it was before it was wrapped."""

import glob
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_xla import _unsupported
from torch_xla.core import _saving
from torch_xla.core._loading import load_safely

__getattr__ = _unsupported.missing_names(__name__)

METADATA_VERSION = 1


def _without_wrappers(name: str, wrappers: set[str]) -> str:
    parts = name.split(".")
    return ".".join(each for n, each in enumerate(parts) if ".".join(parts[:n]) not in wrappers)


def consolidate_sharded_state_dicts(
    state_dict_list: Sequence[Mapping[str, Any]], shard_metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Takes the state dicts in the order of their ranks. Buffers are taken from the first."""
    if shard_metadata.get("version") != METADATA_VERSION:
        raise ValueError("these shards were saved by PyTorch/XLA itself, or by a newer Quickmatch")
    if len(state_dict_list) != (size := shard_metadata["world_size"]):
        raise ValueError(f"the model has {size} shards, but {len(state_dict_list)} were given")
    wrappers, whole = set(shard_metadata["wrappers"]), {}
    for name, value in state_dict_list[0].items():
        if (shape := shard_metadata["shapes"].get(name)) is not None:
            value = torch.cat([each[name] for each in state_dict_list])
            if list(value.shape) != shape:
                raise ValueError(f"the shards of {name} make {list(value.shape)}, and not {shape}")
        whole[_without_wrappers(name, wrappers)] = value
    return whole


def consolidate_sharded_model_checkpoints(
    ckpt_prefix: str, ckpt_suffix: str = "*.pth", save_path: str = "", save_model: bool = True
) -> tuple[dict[str, Any], str | None]:
    """Reads files that each have a rank's "model" and "shard_metadata". The suffix is a glob."""
    save_path = save_path or f"{ckpt_prefix}_consolidated.pth"
    paths = [
        each for each in glob.glob(glob.escape(ckpt_prefix) + ckpt_suffix) if each != save_path
    ]
    if not paths:
        raise FileNotFoundError(f"no file matches {ckpt_prefix}{ckpt_suffix}")
    files = [load_safely(path, "cpu") for path in paths]
    files.sort(key=lambda each: each["shard_metadata"]["rank"])
    ranks = [each["shard_metadata"]["rank"] for each in files]
    if ranks != list(range(size := files[0]["shard_metadata"]["world_size"])):
        raise ValueError(f"the model has {size} shards, but the files are of the ranks {ranks}")
    whole = consolidate_sharded_state_dicts([x["model"] for x in files], files[0]["shard_metadata"])
    if not save_model:
        return whole, None
    _saving.save_for_cpu({"model": whole}, save_path)
    return whole, save_path
