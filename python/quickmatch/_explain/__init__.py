"""quickmatch.explain()."""

import contextlib
from collections.abc import Iterator

from quickmatch import _C, _events
from quickmatch._explain.report import Report

__all__ = ["Report", "explain"]


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Reports what the device does, on any thread, during the block. It syncs before and after.

    with quickmatch.explain() as report:
        train_step()
    print(report)
    report.save("report.html")
    """
    _C.sync()
    report = Report()
    _events.add(report)
    try:
        yield report
        _C.sync()
    finally:
        report.close()
        _events.remove(report)
