"""PyTorch/XLA's environment variables, except those that choose the backend.

They are read on import, and again until the first sync, so a script may set them after its imports.
"""

import os
import sys
import threading
import warnings
from typing import NamedTuple

from quickmatch import _events
from quickmatch._explain.differences import History
from quickmatch._explain.tables import printable
from quickmatch._units import counted, duration

_WITHOUT_EFFECT = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
_FLAGS = {"": False, "0": False, "false": False, "1": True, "true": True}


class _Debugging(NamedTuple):
    level: int = 0
    graph_file: str = ""


class _Reporter(_events.Listener):
    def __init__(self, debugging: _Debugging) -> None:
        self.debugging = debugging
        self.wants_text = bool(debugging.graph_file)
        self.history = History()
        self.lock = threading.Lock()

    def ran(self, run: _events.Run) -> None:
        place = printable(
            f"{counted(len(run.graph.calls), 'operation')}, flushed at {run.site}: {run.cause}"
        )
        with self.lock:
            if self.debugging.graph_file:
                with open(self.debugging.graph_file, "a", encoding="utf-8") as file:
                    file.write(f"# {place}\n{run.graph.text}\n")
            if self.debugging.level:
                self._print(run, place)

    def _print(self, run: _events.Run, place: str) -> None:
        difference = self.history.add(run)
        if run.was_compiled:
            lines = [f"Compilation Analysis: {duration(run.ready - run.begin)} for {place}"]
            if difference:
                change = printable(f"{difference.site}: {difference.text}")
                lines.append(f"Compilation Analysis:   what differed, at {change}")
            print(*lines, sep="\n", file=sys.stderr)
        elif self.debugging.level >= 2:
            print(
                f"Execution Analysis: {duration(run.end - run.ready)} for {place}", file=sys.stderr
            )


def _flag(name: str) -> bool:
    text = os.environ.get(name, "")
    if text.lower() not in _FLAGS:
        raise ValueError(f"{name} is {text!r}, but must be 0, 1, false or true")
    return _FLAGS[text.lower()]


def _read() -> _Debugging:
    level = os.environ.get("PT_XLA_DEBUG_LEVEL", "")
    if level not in ("", "0", "1", "2"):
        raise ValueError(f"PT_XLA_DEBUG_LEVEL is {level!r}, but must be 0, 1 or 2")
    graph_file = os.environ.get("XLA_SAVE_TENSORS_FILE", "")
    if graph_file:
        graph_file = os.path.abspath(f"{graph_file}.{os.environ.get('RANK', '0')}")
        if not os.access(os.path.dirname(graph_file), os.W_OK):
            raise ValueError(f"XLA_SAVE_TENSORS_FILE: cannot write {graph_file!r}")
    return _Debugging(int(level or 2 * _flag("PT_XLA_DEBUG")), graph_file)


_reporter: _Reporter | None = None
_warned: set[str] = set()
is_final = False


def apply(final: bool = False) -> None:
    global _reporter, is_final
    if is_final:
        return
    for name in _WITHOUT_EFFECT:
        if _flag(name) and name not in _warned:
            _warned.add(name)
            advice = "use model.to(torch.bfloat16) or torch.autocast('xla')"
            warnings.warn(f"{name} does nothing in Quickmatch: {advice}", stacklevel=3)
    debugging = _read()
    if debugging != (_reporter.debugging if _reporter else _Debugging()):
        if _reporter:
            _events.remove(_reporter)
        _reporter = _Reporter(debugging) if any(debugging) else None
        if _reporter:
            _events.add(_reporter)
    is_final = final
