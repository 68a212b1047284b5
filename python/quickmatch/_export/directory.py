"""The files of an export, which are replaced all together and checked when they are read.

A save fills a scratch folder, and commits by renaming that to `.next`. Its files then move into
place. If the process dies meanwhile, a reader takes those that are still in `.next` from there.
"""

import contextlib
import hashlib
import json
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quickmatch import _durable

FORMAT = "quickmatch-export"
VERSION = 3
MANIFEST, MODULE, WEIGHTS = "manifest.json", "module.mlir", "weights.safetensors"
NEXT = ".next"


def path_of(directory: Path, name: str) -> Path:
    waiting = directory / NEXT / name
    return waiting if waiting.exists() else directory / name


def _checksums(directory: Path, manifest: dict[str, Any]) -> dict[str, str]:
    keys = ["arguments", "results"] + ["dimensions"] * (manifest["version"] > 2)
    entries = json.dumps([manifest[key] for key in keys], sort_keys=True)
    sums = {MANIFEST: hashlib.sha256(entries.encode()).hexdigest()}
    for name in (MODULE, WEIGHTS):
        with path_of(directory, name).open("rb") as file:
            sums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return sums


def _move_into_place(directory: Path) -> None:
    waiting = directory / NEXT
    if (waiting / MANIFEST).exists():
        # A reader that does not know of the folder must find no manifest, rather than a mixture.
        (directory / MANIFEST).unlink(missing_ok=True)
        for name in (WEIGHTS, MODULE, MANIFEST):
            if (waiting / name).exists():
                _durable.replace(waiting / name, directory / name)
    with contextlib.suppress(FileNotFoundError):
        waiting.rmdir()


def write(directory: Path, entries: dict[str, Any], fill: Callable[[Path], None]) -> None:
    """`fill` writes the module and the weights into the folder that it is given."""
    directory.mkdir(parents=True, exist_ok=True)
    _move_into_place(directory)
    scratch = directory / f"{NEXT}-{secrets.token_hex(4)}"
    scratch.mkdir()
    try:
        fill(scratch)
        manifest = {"format": FORMAT, "version": VERSION, **entries}
        manifest["sha256"] = _checksums(scratch, manifest)
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        _durable.flush_to_disk(*scratch.iterdir())
        _durable.replace(scratch, directory / NEXT)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    _move_into_place(directory)


def read_manifest(directory: Path) -> dict[str, Any]:
    """Raises, with the file's name, if any file of the export is damaged."""
    path = path_of(directory, MANIFEST)
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT or manifest["version"] < 1:
            raise KeyError("format")
        damaged = []
        if 1 < manifest["version"] <= VERSION:  # version 1 has no checksums
            sums = _checksums(directory, manifest)
            damaged = [name for name, found in sums.items() if manifest["sha256"][name] != found]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not the manifest of an export") from error
    if manifest["version"] > VERSION:
        raise ValueError(
            f"{path} has version {manifest['version']} of the export format, but this "
            f"Quickmatch reads only up to version {VERSION}: install a newer one"
        )
    if damaged:
        file = path_of(directory, damaged[0])
        raise ValueError(f"{file} is damaged: it does not have the checksum that {path} gives")
    return manifest
