"""The object that explain() yields."""

import os

from quickmatch._explain import tables
from quickmatch._explain.advice import Advice, advice_for
from quickmatch._explain.collector import Collector


class Report(Collector):
    """What the device did during an `explain()` block.

    `print` shows it as tables, and `save` writes it as a web page. `times`, `lines`, `advice`,
    `cuts` (the flushes), `compilations`, `library_calls` (the fallbacks) and `kernels` hold the
    tables' data.
    """

    @property
    def advice(self) -> list[Advice]:
        return list(advice_for(self))

    def __str__(self) -> str:
        return tables.as_text(self)

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs no other file and no network."""
        from quickmatch._explain import page  # which imports jinja2

        text = page.render(self)
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
