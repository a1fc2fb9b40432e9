"""From source to a function, and from a user's function to source."""

import ast
import hashlib
import inspect
import linecache
import math
import re
import sys
import textwrap
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

LIBRARY_PACKAGES = sys.stdlib_module_names | {"numpy", "scipy", "torch", "jax"}
LIBRARY_MODULES = (
    *("math", "typing", "collections.abc", "numpy", "numpy.typing", "scipy.special", "scipy.stats"),
    *("torch", "torch.special", "torch.distributions", "torch.nn.functional", "jax"),
    "jax.scipy.special",
)
"""Their functions have no `__module__`, or that of a private module."""
MAX_ARRAY_SIZE = 1000


def compile_source(source: str, name: str) -> Callable[..., Any]:
    """The function `name` of a module, whose lines tracebacks and checks can show."""
    filename = f"<repair {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {"__name__": "repaired"}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def get_original_source(function: Callable[..., object]) -> str:
    """Its definition, after the imports, constants and functions that it needs.

    Empty if Python has no source for it.
    """
    if not inspect.isfunction(function):
        return ""
    header: dict[str, None] = {}
    definitions: list[str] = []
    visited = {function}

    def add_definition(current: Callable[..., object], lambda_name: str) -> None:
        source, scope = get_definition(current, lambda_name), get_scope(current)
        tree = ast.parse(source)
        used = {x.id for x in ast.walk(tree) if isinstance(x, ast.Name)}
        used -= {*inspect.unwrap(current).__code__.co_varnames}
        for name, value in ((name, scope[name]) for name in sorted(used & scope.keys())):
            is_function = inspect.isfunction(inspect.unwrap(value) if callable(value) else value)
            if is_function and getattr(value, "__module__", None) == function.__module__:
                if value not in visited:
                    visited.add(value)
                    add_definition(value, name)
                if value.__name__ not in (name, "<lambda>"):
                    definitions.append(f"{name} = {value.__name__}\n")
            else:
                header.update(dict.fromkeys(format_binding(name, value).splitlines()))
        definitions.append(source)

    with suppress(OSError, SyntaxError, ValueError):
        add_definition(function, "repaired")
        return "\n\n\n".join(filter(None, [format_header(header), "\n\n".join(definitions)]))
    return ""


def format_header(lines: Iterable[str]) -> str:
    """Imports and then assignments, in groups as isort has them."""
    groups: dict[int, list[str]] = {}
    for line in sorted(set(filter(None, lines)), key=lambda x: (x.startswith("from"), x)):
        is_standard = line.split()[1].partition(".")[0] in sys.stdlib_module_names
        groups.setdefault(2 if " = " in line else int(not is_standard), []).append(line)
    return "\n\n".join("\n".join(groups[key]) for key in sorted(groups))


def get_scope(function: Callable[..., object]) -> dict[str, Any]:
    """The global and enclosing variables that a function can read."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return {}
    return function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)


def get_definition(function: Callable[..., object], lambda_name: str = "repaired") -> str:
    code = inspect.unwrap(function).__code__
    if code.co_name != "<lambda>":
        return textwrap.dedent(inspect.getsource(function))
    nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
    (node,) = (x for x in nodes if isinstance(x, ast.Lambda) and x.lineno == code.co_firstlineno)
    return f"def {lambda_name}({ast.unparse(node.args)}):\n    return {ast.unparse(node.body)}\n"


def has_literal_repr(value: object) -> bool:
    with suppress(ValueError, SyntaxError, TypeError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False


def format_binding(name: str, value: object, is_library_only: bool = False) -> str:
    """The statements that give `name` this value; empty if there are none."""
    if has_literal_repr(value):
        return f"{name} = {value!r}"
    if isinstance(value, float | np.ndarray | np.number) and np.size(value) <= MAX_ARRAY_SIZE:
        return _format_numeric_binding(name, value)
    if inspect.ismodule(value):
        owner = value.__name__
        statement = f"import {owner}" + f" as {name}" * (name != owner)
        if owner.endswith(f".{name}"):
            statement = f"from {owner.removesuffix(f'.{name}')} import {name}"
    else:
        attribute = getattr(value, "__name__", name)
        owners = (*LIBRARY_MODULES, getattr(value, "__module__", None) or "math")
        owner = next((x for x in owners if _exports_value(x, attribute, value)), "__main__")
        statement = f"from {owner} import {attribute}" + f" as {name}" * (name != attribute)
    is_library = owner.partition(".")[0] in LIBRARY_PACKAGES
    return statement if owner != "__main__" and (is_library or not is_library_only) else ""


def _exports_value(module_name: str, attribute: str, value: object) -> bool:
    return vars(sys.modules.get(module_name, math)).get(attribute, math) is value


def _format_numeric_binding(name: str, value: float | np.generic | NDArray[np.generic]) -> str:
    """For the values that have no literal: arrays, NumPy's scalars and the infinities."""
    if not isinstance(value, np.generic | np.ndarray):
        return f'{name} = float("{value}")'
    if value.dtype.kind not in "biuf":
        return ""
    items = re.sub(r"-?inf|nan", r'float("\g<0>")', repr(value.tolist()))
    return f'import numpy as np\n{name} = np.array({items}, "{value.dtype}")'
