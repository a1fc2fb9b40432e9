"""Digests of a user's code, so that runs of different code are never mixed in one study.

A digest covers bytecode, defaults, closures and referenced globals, recursively. Line numbers,
comments and docstrings are not part of it. Library code is identified by its name.
"""

import argparse
import copyreg
import dis
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import io
import json
import secrets
import site
import sys
import sysconfig
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial, reduce
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

PROJECT_PACKAGES = ("approx", "analysis", "al_experiments", "paper_figures", "evibald")
PRIMITIVES = (type(None), bool, int, float, complex, str, bytes)
NAMESPACES = (ModuleType, argparse.Namespace, SimpleNamespace)
STATELESS = (io.IOBase, type(threading.Lock()), type(threading.RLock()), threading.local)
IMMUTABLE_TYPE_FLAG = 1 << 8
METADATA = frozenset({
    "__doc__", "__module__", "__qualname__", "__firstlineno__", "__dict__", "__weakref__",
    "__slotnames__", "__static_attributes__", "__annotations__", "__annotate_func__",
    "__annotations_cache__", "__abstractmethods__", "_abc_impl", "__annotate__",
    "__classcell__", "__classdictcell__",
})  # fmt: skip
"""Class attributes that describe the source, or that Python fills in on first use."""


def compute_fingerprint(value: object, *, includes_state: bool = True) -> str:
    """A digest that is the same for the same code in any process of one Python version.

    Without `includes_state` it omits what running the code may change: lists, sets, arrays and
    the attributes of instances. A value that cannot be inspected gets a digest that never recurs.

    >>> compute_fingerprint(lambda x: 2 * x) == compute_fingerprint(lambda x: 2 * x)
    True
    >>> compute_fingerprint(lambda x: 2 * x) == compute_fingerprint(lambda x: 3 * x)
    False
    """
    try:
        return _Hasher(includes_state).hash_value(value).hex()
    except Exception as error:  # noqa: BLE001 - a user's `__reduce__` may raise anything
        message = f"your code references a value that has no digest ({error}), so it cannot resume"
        warnings.warn(message, stacklevel=3)
        return secrets.token_hex(32)


class _Hasher:
    def __init__(self, includes_state: bool) -> None:
        self._includes_state, self._depth = includes_state, 0
        # Each value is kept, so that its id is not reused.
        self._memo: dict[int, tuple[object, bytes]] = {}

    def hash_value(self, value: object) -> bytes:
        if type(value) in PRIMITIVES:
            content = value if isinstance(value, bytes) else ascii(value).encode()
            return hashlib.sha256(type(value).__name__.encode() + content).digest()
        if id(value) not in self._memo:
            # A cycle refers back to this placeholder.
            self._memo[id(value)] = value, self.hash_value(f"cycle {self._depth}")
            self._depth += 1
            digests = b"".join(map(self.hash_value, self._decompose_value(value)))
            self._depth -= 1
            self._memo[id(value)] = value, hashlib.sha256(digests).digest()
        return self._memo[id(value)][1]

    def _decompose_value(self, value: Any) -> list[object]:
        """The values that determine `value`."""
        if (name := _get_library_name(value)) is not None:
            return ["library", name]
        match value:
            case FunctionType():
                return ["function", *_list_function_parts(value)]
            case CodeType():
                return ["code", *_list_code_parts(value)]
            case type():
                return ["class", value.__bases__, dict(_list_class_attributes(value))]
            case ModuleType():
                names = sorted(name for name in vars(value) if not name.startswith("__"))
                return ["module", {name: getattr(value, name) for name in names}]
            case MethodType():
                return ["method", value.__func__, value.__self__]
            case partial():
                return ["partial", value.func, value.args, value.keywords]
            case classmethod() | staticmethod():
                return [type(value), value.__func__]
            case property():
                return ["property", value.fget, value.fset]
            case cached_property():
                return ["cached property", value.func]
            case weakref.ref():
                return ["reference", value()]
            case tuple():
                return [type(value), *value]
            case frozenset() | set() if self._includes_state or isinstance(value, frozenset):
                return ["set", *sorted(map(self.hash_value, value))]
        if type(value) is dict or isinstance(value, MappingProxyType):
            items = (x for x in value.items() if self._includes_state or isinstance(x[0], str))
            return ["dict", *items]
        # Caches and JIT compilers hold state that differs between processes.
        if callable(value) and inspect.getattr_static(value, "__wrapped__", None) is not None:
            is_users = _get_library_name(type(value)) is None
            return [type(value), value.__wrapped__, is_users and getattr(value, "__dict__", None)]
        if isinstance(value, STATELESS) or not self._includes_state:
            return [type(value)]
        return [type(value), *_list_state(value)]


def _list_state(value: Any) -> list[object]:
    """What pickling would store, which `_Hasher` then follows into user code."""
    if type(value) is list:
        return value
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu().contiguous().flatten()
        content = dense.view(torch.uint8).numpy() if dense.numel() else None
        return [value.dtype, tuple(value.shape), value.requires_grad, content]
    if type(value) in (np.ndarray, np.memmap):
        if value.dtype.hasobject:
            return [value.tolist()]
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return [str(value.dtype), value.shape, hashlib.sha256(content.data).digest()]
    if isinstance(value, torch.jit.ScriptFunction):
        return [value.code]
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _list_function_parts(function: FunctionType) -> list[object]:
    if (uncompiled := getattr(function, "_torchdynamo_orig_callable", None)) is not None:
        return [uncompiled]
    code, closure = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            closure[name] = cell.cell_contents
    defaults = function.__defaults__, function.__kwdefaults__
    if _is_library(function.__globals__.get("__name__")):
        return [code, defaults, closure]
    references = _list_references(code, function.__globals__, closure)
    return [code, defaults, vars(function), *references]


def _list_instructions(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]


def _list_code_parts(code: CodeType) -> Iterator[object]:
    yield from (code.co_argcount, code.co_kwonlyargcount, code.co_exceptiontable)
    yield code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    instructions = _list_instructions(code)
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        # A class body stores its line number and its docstring.
        if not (following and following.opname == "STORE_NAME" and following.argval in METADATA):
            yield instruction.opname, instruction.argval


def _list_references(
    code: CodeType, scope: dict[str, Any], closure: dict[str, object]
) -> Iterator[object]:
    """The outer variables and the modules that `code` reads. Of a namespace, only its attribute."""
    instructions = _list_instructions(code)
    for index, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        if isinstance(name, CodeType):
            yield from _list_references(name, scope, closure)
        elif operation == "LOAD_GLOBAL" and name in ("globals", "eval"):
            yield {key: eval(key, scope) for key in sorted(scope) if not key.startswith("_")}
        elif operation == "IMPORT_NAME":
            level, attributes = (x.argval for x in instructions[index - 2 : index])
            yield _import_user_module("." * level + name, scope.get("__package__"), attributes)
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF"):
            variables = closure if operation.endswith("DEREF") else scope
            if name in variables and name != "__name__":
                # Unlike a dictionary lookup, this resolves a lazy import.
                value = closure[name] if variables is closure else eval(name, scope)
                for following in instructions[index + 1 :]:
                    if following.opname != "LOAD_ATTR" or not isinstance(value, NAMESPACES):
                        break
                    if isinstance(value, ModuleType) and _is_library(value.__name__):
                        break
                    value = getattr(value, following.argval, None)
                yield value


def _import_user_module(
    name: str, package: str | None, attributes: tuple[str, ...] | None
) -> object:
    with suppress(ImportError):
        absolute = importlib.util.resolve_name(name, package)
        if not _is_library(absolute):
            module = __import__(absolute, fromlist=attributes or ())
            return tuple(getattr(module, x, None) for x in attributes) if attributes else module
    return None


def _list_class_attributes(cls: type) -> Iterator[tuple[str, object]]:
    def remove_hook(attribute: Any) -> object:
        # torch wraps an optimiser class's own or inherited `step` when it is first instantiated.
        is_hook = isinstance(attribute, FunctionType) and hasattr(attribute, "hooked")
        return attribute.__wrapped__ if is_hook else attribute

    for name, attribute in sorted(vars(cls).items()):
        inherited = next((vars(x)[name] for x in cls.__mro__[1:] if name in vars(x)), METADATA)
        if name not in METADATA and remove_hook(attribute) is not remove_hook(inherited):
            yield name, remove_hook(attribute)


def _get_library_name(value: object) -> str | None:
    """The name under which a library exports a module, class or function."""
    if isinstance(value, ModuleType):
        return value.__name__ if _is_library(value.__name__) else None
    module = getattr(value, "__module__", None) if callable(value) else None
    name = getattr(value, "__qualname__", None) if isinstance(module, str) else None
    if not isinstance(name, str):
        return None
    if isinstance(value, type) and value.__flags__ & IMMUTABLE_TYPE_FLAG:
        return f"{module}.{name}"
    with suppress(AttributeError, KeyError):
        parts = name.split(".")
        if _is_library(module) and reduce(getattr, parts, sys.modules[str(module)]) is value:
            return f"{module}.{name}"
    return None


def _is_library(module: str | None) -> bool:
    package = (module or "__main__").partition(".")[0]
    if package in PROJECT_PACKAGES:
        return True
    if package == "__main__" or package in _list_local_packages():
        return False
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:
        return False
    if spec is None:
        return False
    origin = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    roots = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return origin in ("built-in", "frozen") or any(map(Path(origin).is_relative_to, roots))


@cache
def _list_local_packages() -> frozenset[str]:
    """Packages installed from a directory or a repository change without a new name."""
    return frozenset(
        file.parts[0].removesuffix(".py")
        for distribution in importlib.metadata.distributions()
        if {"dir_info", "vcs_info"}
        & {*json.loads(distribution.read_text("direct_url.json") or "{}")}
        for file in distribution.files or ()
    )
