"""A hashable summary of all the state that a function can read, so that its graph can be cached."""

import dis
import functools
import sys
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from approx.backends.conversion import copy_to_host, is_tensor

STATELESS_PACKAGES = frozenset(
    {"numpy", "scipy", "torch", "approx", "math", "operator", "_operator", "functools", "itertools"}
    | {"builtins", "abc", "typing"}
)
STATEFUL_NAMES = frozenset(
    {"random", "rvs", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "io", "distributed"}
    | {"open", "input", "eval", "exec", "globals", "getattr", "__import__", "id", "hash", "print"}
    | {"__annotations__", "__annotate__", "get_type_hints", "singledispatch"}
)
"""Code that uses one of these names reads or writes more than its variables."""
ATOMIC_TYPES = frozenset({type(None), type(...), bool, int, str, bytes, range, np.ufunc})
MAX_VALUE_COUNT, MAX_ARRAY_SIZE = 1000, 1 << 14


class UncacheableError(Exception):
    """The function may depend on state that no fingerprint covers."""


class _Record:
    """An ordinary instance, whose state is all in its `__dict__`."""


def compute_fingerprint(value: object) -> Hashable | None:
    """Equal for two functions only if they compute the same. None if that cannot be told."""
    try:
        return _Fingerprinter().visit_value(value)
    except UncacheableError:
        return None


def _is_stateless(module_name: str | None) -> bool:
    parts = (module_name or "").split(".")
    return parts[0] in STATELESS_PACKAGES and STATEFUL_NAMES.isdisjoint(parts)


class _Identity:
    """Compares by identity, and keeps the object alive so that no other takes its id."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value


@functools.lru_cache(1024)
def _list_global_names(key: _Identity) -> tuple[str, ...]:
    code: CodeType = key.value
    instructions = list(dis.get_instructions(code))
    has_import = any(x.opname == "IMPORT_NAME" for x in instructions)
    if has_import or not STATEFUL_NAMES.isdisjoint(code.co_names):
        raise UncacheableError
    names = [x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    for constant in code.co_consts:
        # The annotations of an inner function are evaluated only if code asks for them.
        if type(constant) is CodeType and constant.co_name != "__annotate__":
            names += _list_global_names(_Identity(constant))
    return tuple(dict.fromkeys(names))


class _Fingerprinter:
    def __init__(self) -> None:
        self.visited: dict[int, int] = {}
        self.value_count = 0

    def visit_value(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in ATOMIC_TYPES:
            return kind, value
        if kind is float:
            return value.hex()
        if kind is ModuleType or value is np:
            return self._require_stateless(value, value.__name__)
        self.value_count += 1
        if self.value_count > MAX_VALUE_COUNT:
            raise UncacheableError
        if kind in (tuple, list, set, frozenset) or (
            issubclass(kind, tuple) and hasattr(kind, "_fields") and _is_stateless(kind.__module__)
        ):
            return kind, *map(self.visit_value, value)
        if issubclass(kind, dict) and kind.__module__ in ("builtins", "collections"):
            return kind, *map(self.visit_value, value), *map(self.visit_value, value.values())
        if kind is np.ndarray or isinstance(value, np.generic) or is_tensor(value):
            return self._visit_array(value)
        if id(value) in self.visited:
            return "visited", self.visited[id(value)]
        self.visited[id(value)] = len(self.visited)
        return self._visit_object(value, kind)

    def _visit_array(self, value: Any) -> Hashable:
        if np.prod(value.shape) > MAX_ARRAY_SIZE or value.dtype == object:
            raise UncacheableError
        if is_tensor(value) and (value.layout != sys.modules["torch"].strided or value.is_meta):
            raise UncacheableError
        requires_grad = getattr(value, "requires_grad", None)
        return (
            is_tensor(value),
            str(value.dtype),
            value.shape,
            requires_grad,
            copy_to_host(value).tobytes(),
        )

    def _visit_object(self, value: Any, kind: type) -> Hashable:
        if kind is FunctionType:
            return self._visit_function(value)
        if kind is functools.partial:
            return kind, self.visit_value((value.func, value.args, value.keywords))
        if kind is MethodType:
            return kind, self.visit_value((value.__func__, value.__self__))
        if kind in (staticmethod, classmethod, property):
            return kind, self.visit_value(value.fget if kind is property else value.__func__)
        if kind is BuiltinFunctionType:
            owner = (
                self.visit_value(value.__self__)
                if not isinstance(value.__self__, ModuleType)
                else None
            )
            if value.__name__ in STATEFUL_NAMES:
                raise UncacheableError
            return self._require_stateless(value, value.__module__), owner
        if isinstance(value, type):
            return self._visit_class(value)
        if isinstance(value, np.dtype) or kind.__name__ in (
            "_ArrayFunctionDispatcher",
            "dtype",
            "device",
        ):
            return self._require_stateless(value, getattr(value, "__module__", kind.__module__))
        if kind.__basicsize__ != _Record.__basicsize__ or not hasattr(value, "__dict__"):
            raise UncacheableError
        return self.visit_value(kind), self.visit_value(vars(value))

    def _visit_function(self, function: FunctionType) -> Hashable:
        try:
            state = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError as error:
            raise UncacheableError from error
        code, namespace = _Identity(function.__code__), function.__globals__
        if not _is_stateless(namespace.get("__name__")):
            state += [namespace.get(name) for name in _list_global_names(code)]
            state += [function.__defaults__, function.__kwdefaults__, function.__dict__ or None]
        return code, *map(self.visit_value, state)

    def _visit_class(self, kind: type) -> Hashable:
        if _is_stateless(kind.__module__):
            return kind
        members = {
            name: member
            for name, member in vars(kind).items()
            if type(member) is FunctionType or not name.startswith("__")
        }
        return kind, self.visit_value(members), self.visit_value(kind.__bases__)

    def _require_stateless(self, value: object, module_name: str | None) -> Hashable:
        if not _is_stateless(module_name):
            raise UncacheableError
        return _Identity(value)
