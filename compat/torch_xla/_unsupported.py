"""Clear errors for the names and modules of PyTorch/XLA that Quickmatch does not provide."""

import dis
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def _message(name: str) -> str:
    return f"{name} is not supported by Quickmatch. Its docs/migrating.md lists what is."


def missing_names(module: str) -> Callable[[str], Any]:
    """Returns a module-level `__getattr__` that imports a submodule, or else raises our error."""

    def refuse(name: str) -> Any:
        is_package = "__path__" in vars(sys.modules[module])
        if is_package and name.isidentifier() and importlib.util.find_spec(f"{module}.{name}"):
            return importlib.import_module(f"{module}.{name}")
        # `from module import name` would replace the message of an AttributeError with its own.
        caller = sys._getframe(1)
        is_import = caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]
        if is_import and f"{module}.{name}" not in sys.modules:
            raise ImportError(_message(f"{module}.{name}"), name=module)
        raise AttributeError(_message(f"{module}.{name}"))

    return refuse


class MissingModules(importlib.abc.MetaPathFinder):
    """The last finder on `sys.meta_path`, so it sees only the modules that do not exist."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> None:
        # Raise only for an import: callers of importlib.util.find_spec expect None.
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if fullname.startswith("torch_xla.") and is_import:
            raise ModuleNotFoundError(_message(fullname), name=fullname)
