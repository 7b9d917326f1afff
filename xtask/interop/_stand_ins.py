"""Empty modules in place of packages that need a device, or that a check has no use for."""

import importlib.abc
import importlib.machinery
import types
from collections.abc import Sequence
from typing import Any
from unittest import mock


class _Anything(type):
    """A class, so that it can be a base or an annotation, of which every attribute is another."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _anything(name)

    def __getitem__(cls, _: object) -> Any:
        return cls


def _anything(name: str) -> type:
    return _Anything(name, (), {"__init__": lambda *_, **__: None, "__call__": lambda *_, **__: mock.MagicMock()})


class _Module(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _anything(name)


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """At the end of `sys.meta_path`, it supplies these packages if they are not installed."""

    def __init__(self, packages: Sequence[str]) -> None:
        self.packages = packages

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_ours = name.partition(".")[0] in self.packages
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass
