"""Loading a function that the user names on the command line."""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any


def get_script_path(target: str) -> Path:
    """The file that `load_function` runs, if it exists."""
    return Path(target.rpartition(":")[0].removesuffix(".py") + ".py")


def load_function(target: str) -> Callable[..., Any]:
    """Load `module:function` or `file.py:function`."""
    module, _, name = target.rpartition(":")
    if not (module and name):
        raise ValueError(f"name the function as module:function or file.py:function; got {target}")
    script = get_script_path(target)
    # Last on the path, so that a user's analysis.py cannot shadow the package of that name.
    sys.path.append(str(script.resolve().parent))
    try:
        function = runpy.run_path(str(script))[name] if script.is_file() else resolve_name(target)
    except Exception as error:
        raise ValueError(f"could not load {target}: {error!r}") from error
    if not callable(function):
        raise ValueError(f"{target} is not a function; got {type(function).__name__}")
    return function


def load_function_or_name(text: str) -> Callable[..., Any] | str:
    """Load a function if `text` has a colon. Otherwise it is a built-in name."""
    return load_function(text) if ":" in text else text
