"""Makes a traceback what it would be without the command and its mode."""

from types import TracebackType

_OURS = ("quickmatch._auto", "quickmatch._patches", "torch.overrides")


def _module_of(entry: TracebackType) -> str:
    return getattr(entry.tb_frame.f_globals.get("__spec__"), "name", "")


def _without_ours(trace: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while trace:
        if _module_of(trace) == "quickmatch.__main__":
            kept.clear()  # runpy's frames above it
        elif not _module_of(trace).startswith(_OURS):
            code = trace.tb_frame.f_code
            if (
                kept
                and kept[-1].tb_frame.f_code is code
                and "handle_torch_function" in code.co_names
            ):
                kept.pop()  # it handed itself to the mode, which called it again
            kept.append(trace)
        trace = trace.tb_next
    for entry in reversed(kept):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


def hide_our_frames(error: BaseException) -> None:
    """From this exception, and from those that it is chained to or groups."""
    errors = [error]
    for each in errors:
        each.__traceback__ = _without_ours(each.__traceback__)
        linked = (each.__cause__, each.__context__, *getattr(each, "exceptions", ()))
        errors += [x for x in linked if x is not None and all(x is not seen for seen in errors)]
