"""Finds the line of the user's source code that caused an operation or a flush."""

import enum
import functools
import linecache
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple

import torch


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()


class Site(NamedTuple):
    """The innermost line of user code, and of any installed package that the user's line called."""

    user: Line | None = None
    package: Line | None = None
    is_backward: bool = False  # the operation computes that line's gradient

    @property
    def lines(self) -> list[Line]:
        return [line for line in (self.user, self.package) if line]

    @property
    def source(self) -> str:
        return self.lines[-1].source if self.lines else ""

    def __str__(self) -> str:
        place = " > ".join(map(str, self.lines)) or "(unknown)"
        return f"{place} (backward)" if self.is_backward else place


class _Owner(enum.Enum):
    USER = enum.auto()
    PACKAGE = enum.auto()
    FRAMEWORK = enum.auto()


_INTERACTIVE_FILES = ("<string>", "<stdin>", "<console>", "<ipython-input", "<python-input")
_MAX_FORWARD_SITES = 1 << 17

_numbers: dict[Site, int] = {}
_sites: list[Site] = []
_lock = threading.RLock()
_forward: dict[tuple[int, int], Site] = {}  # by thread and autograd sequence number


@functools.cache
def _owner(file: str) -> _Owner:
    if file.startswith("<"):
        return _Owner.USER if file.startswith(_INTERACTIVE_FILES) else _Owner.FRAMEWORK
    path = PurePath(file)
    for name in ("torch", "quickmatch", "quickmatch_autoload", "torch_xla"):
        if any(map(path.is_relative_to, getattr(sys.modules.get(name), "__path__", ()))):
            return _Owner.FRAMEWORK
    if {"site-packages", "dist-packages"} & set(path.parts):
        return _Owner.PACKAGE
    return _Owner.FRAMEWORK if path.is_relative_to(sysconfig.get_path("stdlib")) else _Owner.USER


def _site_of(innermost_first: Iterable[tuple[str, int]]) -> Site:
    package = None
    for file, number in innermost_first:
        owner = _owner(file)
        if owner is _Owner.USER:
            return Site(Line(file, number), package)
        if owner is _Owner.PACKAGE and package is None:
            package = Line(file, number)
    return Site(None, package)


def is_users(file: str) -> bool:
    return _owner(file) is _Owner.USER


def _stack(frame: FrameType | None) -> Iterator[tuple[str, int]]:
    while frame:
        yield frame.f_code.co_filename, frame.f_lineno or 0
        frame = frame.f_back


def here() -> Site:
    return _site_of(_stack(sys._getframe()))


def number_of_frame(frame: FrameType) -> int:
    site = _site_of(_stack(frame))
    return number_of(site) if site.lines else -1


def of_operation() -> Site:
    """Like `here`, except that a backward pass gets the forward line that it differentiates."""
    thread, node = threading.get_ident(), torch._C._current_autograd_node()
    if node is None:
        if len(_forward) > _MAX_FORWARD_SITES:
            _forward.clear()
        site = here()
        _forward.setdefault((thread, torch.autograd._get_sequence_nr() - 1), site)
        return site
    # Views are not recorded, so a view's autograd node gets the line of the next operation.
    first = node._sequence_nr()
    found = (_forward.get((thread, number)) for number in range(first, first + 8))
    forward = next(filter(None, found), None)
    return forward._replace(is_backward=True) if forward else here()


def of_traceback(text: str, is_backward: bool) -> Site:
    frames = re.findall(r'^\s*File "(.*)", line (\d+)', text, re.MULTILINE)
    site = _site_of((file, int(number)) for file, number in reversed(frames))
    return site._replace(is_backward=is_backward)


def number_of(site: Site) -> int:
    """Interns a site as an integer for the extension. The program's lines bound the table."""
    with _lock:
        if site not in _numbers:
            _sites.append(site)
            _numbers[site] = len(_sites) - 1
        return _numbers[site]


def numbered(number: int) -> Site:
    return _sites[number] if number >= 0 else Site()
