import os
from collections.abc import Iterator

import pytest

import quickmatch

# A lowering that fails on valid arguments only warns, since the fallback gives the right result.
LOWERING_ERRORS_RAISE = "error:internal error in Quickmatch"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("filterwarnings", LOWERING_ERRORS_RAISE)
    # The same for the Python processes that tests start.
    filters = [os.environ.get("PYTHONWARNINGS"), LOWERING_ERRORS_RAISE]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


def lowering_errors() -> int:
    return quickmatch.metrics.counters().get("LoweringErrors", 0)


@pytest.fixture(autouse=True)
def leave_nothing_pending_and_no_failed_lowering() -> Iterator[None]:
    before = lowering_errors()
    yield
    # Pending calls would become part of the next test's graph.
    quickmatch.sync()
    # The warning comes once for each operator, and the test may have caught it.
    assert lowering_errors() <= before, "a lowering failed on arguments that eager accepts"
