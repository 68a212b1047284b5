"""A post-import hook: lets us patch a module that is slow to import without importing it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Execute = Callable[[ModuleType], None]
Around = Callable[[Execute, ModuleType], None]


class _ImportHook(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, around: Around) -> None:
        self.name, self.around = name, around
        self.is_searching = False

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_ours(module: ModuleType) -> None:
                is_ours = module.__name__ == self.name  # a loader may serve many modules
                self.around(execute, module) if is_ours else execute(module)

            spec.loader.exec_module = execute_ours  # type: ignore[method-assign]
        return spec


def around_import(name: str, around: Around) -> None:
    """If the module is imported later, `around(execute, module)` must call `execute(module)`."""
    sys.meta_path.insert(0, _ImportHook(name, around))


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls `callback(module)` once the module has been imported, which may be at once."""

    def execute_then_call(execute: Execute, module: ModuleType) -> None:
        execute(module)
        callback(module)

    if name in sys.modules:
        callback(sys.modules[name])
    else:
        around_import(name, execute_then_call)
