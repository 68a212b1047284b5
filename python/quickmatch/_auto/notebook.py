"""The IPython extension."""

from typing import Any

from quickmatch import _C, _auto
from quickmatch._auto.tracebacks import hide_our_frames


def load(shell: Any) -> None:
    def finish_cell(_: object) -> None:
        """Runs what the cell has left pending, so that its time and its errors are its own."""
        try:
            _C.sync()
        except Exception as error:
            hide_our_frames(error)
            shell.showtraceback((type(error), error, error.__traceback__))

    _auto.enable()
    shell.events.register("post_run_cell", finish_cell)
