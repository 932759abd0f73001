"""Make a config's files importable in worker processes, under their module names in this one."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from jaxevo.cli import user_code


class WorkerObjective:
    """An objective that a worker loads from its file, whose globals therefore need no pickling.

    It is unpickled before `args`, the constraints and the models, so pickle finds their classes
    and functions too.
    """

    def __init__(self, reference: str) -> None:
        self._reference, self.__wrapped__ = reference, user_code.load_function(reference)
        self._is_x64 = jax.config.values["jax_enable_x64"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _load_in_worker, (user_code.get_sources(), self._reference, self._is_x64)


class _SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It runs the text that the command read, so an edit during the run changes no worker."""

    def __init__(self, sources: dict[str, user_code.Source]) -> None:
        self._sources = sources

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> Any:
        return importlib.machinery.ModuleSpec(fullname, self) if fullname in self._sources else None

    def exec_module(self, module: ModuleType) -> None:
        user_code.execute_source(module, self._sources[module.__name__])


def _load_in_worker(sources: dict[str, user_code.Source], reference: str, is_x64: bool) -> Any:
    if is_x64:
        jax.config.update("jax_enable_x64", True)
    sys.meta_path.append(_SourceImporter(sources))
    file, name = user_code.split_reference(reference)
    module_name = next(key for key, source in sources.items() if str(source.path) == file)
    return getattr(importlib.import_module(module_name), name)
