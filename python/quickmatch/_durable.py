"""Writing files so that a crash or a power cut leaves the old contents or the new, whole."""

import os
from pathlib import Path


def flush_to_disk(*paths: str | Path) -> None:
    """Waits until the disk has these files' contents, or these directories' entries."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace(source: str | Path, target: str | Path) -> None:
    """Renames a file or a directory. Its contents reach the disk before its new name does."""
    flush_to_disk(source)
    os.replace(source, target)
    flush_to_disk(Path(target).parent)
