"""Objects in processes of their own, so that each has its own memory, threads and caches."""

import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

SETTLING_SECONDS = 0.1  # for the last process's threads to stop spinning

# Forking from a process that has done the imports, and nothing else, saves seconds each time.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["bench.measure"])

_object: object  # in its process


def silence() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def use_cache(cache: str) -> None:
    os.environ.update(XDG_CACHE_HOME=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    silence()


def _start(build: Callable[[], object], cache: str) -> None:
    global _object
    use_cache(cache)
    _object = build()


def _call(method: str, *arguments: object) -> Any:
    return getattr(_object, method)(*arguments)


class Remote(ProcessPoolExecutor):
    """A proxy for the object that `build` makes in a new process, with its caches in `cache`."""

    def __init__(self, build: Callable[[], object], cache: str) -> None:
        super().__init__(1, PROCESSES, _start, (build, cache))

    def ask(self, method: str, *arguments: object) -> Any:
        return self.submit(_call, method, *arguments).result()
