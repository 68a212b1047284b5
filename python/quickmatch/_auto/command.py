"""The command line, which after its own options is that of `python`."""

import argparse
import builtins
import contextlib
import gc
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
import types
from typing import Any

import quickmatch
from quickmatch import _auto
from quickmatch._auto import bailout
from quickmatch._auto.placement import state
from quickmatch._auto.tracebacks import hide_our_frames


def _parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        "python -m quickmatch",
        usage="%(prog)s [--explain] [--cuda] (script.py | -m module) [ARGUMENT ...]",
        description="Runs an unchanged PyTorch program on Quickmatch's device.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--explain", action="store_true", help="write where the time went to stderr at the end")
    add("--cuda", action="store_true", help="make torch.cuda.is_available() true for the program")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    count = next((n for n, word in enumerate(words) if not word.startswith("-")), len(words))
    options = parser.parse_args(words[:count])
    if count == len(words):
        parser.error("name a script, or a module after -m")
    return options, words[count:]


def _run(target: str, is_module: bool) -> None:
    """Unlike runpy's functions, this leaves `__main__` in place for threads and exit handlers."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    run_as_main: Any = runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        return run_as_main(target)
    path = os.path.abspath(target)
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path[: not sys.flags.safe_path] = [path]
        return run_as_main("__main__", alter_argv=False)
    try:
        with io.open_code(path) as file:
            source = file.read()
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.executable}: can't open file {path!r}: {reason}", file=sys.stderr)
        sys.exit(2)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _explain(report: quickmatch.Report) -> None:
    print(report, file=sys.stderr)
    if state.has_bailed_out:
        print("\nThe graphs were too small to pay, so the rest ran in eager.", file=sys.stderr)


def main() -> None:
    options, sys.argv = _parse(sys.argv[1:])
    command, process = sys.modules["__main__"], os.getpid()  # noqa: F841 (it must stay alive)
    _auto.enable(options.cuda)
    bailout.install()
    gc.freeze()  # no collection need look through PyTorch's own modules again
    try:
        with contextlib.ExitStack() as stack:
            if options.explain:
                stack.callback(lambda: _explain(report) if os.getpid() == process else None)
                report = stack.enter_context(quickmatch.explain())
            try:
                _run(sys.argv[0], options.is_module)
            except SystemExit:
                quickmatch.sync()  # an error in the last operations must not pass unseen
                raise
            quickmatch.sync()
    except SystemExit:
        raise
    except BaseException:
        # The interpreter reports it, and sets the exit status, as it would for the program.
        program_hook = sys.excepthook

        def report_error(kind: Any, error: BaseException, trace: Any) -> None:
            hide_our_frames(error)
            program_hook(kind, error, error.__traceback__)

        sys.excepthook = report_error
        raise
