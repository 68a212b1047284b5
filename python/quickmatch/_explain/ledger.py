"""Where a block's time went, by source line and by activity."""

import collections
import enum
from collections.abc import Iterable

from quickmatch import _sites
from quickmatch._sites import Site


class Activity(enum.StrEnum):
    """In the order of src/backend/time_ledger.h."""

    PYTHON = "Python"
    RECORDING = "recording"
    PLANNING = "planning"
    COMPILING = "compiling"
    KERNELS = "kernels"
    FALLBACKS = "fallbacks"
    COPIES = "copies"
    OBSERVING = "explain"


Rows = Iterable[tuple[int, int, float]]
Times = dict[Site, dict[Activity, float]]


def between(before: Rows, after: Rows) -> Times:
    """The seconds between two readings of the engine's ledger."""
    earlier = {(site, activity): seconds for site, activity, seconds in before}
    times: Times = collections.defaultdict(lambda: dict.fromkeys(Activity, 0.0))
    for site, activity, seconds in after:
        if spent := seconds - earlier.get((site, activity), 0.0):
            times[_sites.numbered(site)][list(Activity)[activity]] += spent
    return times
