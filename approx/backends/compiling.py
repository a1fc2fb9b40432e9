"""Numba's compiler, with machine code kept on disk if the environment names a directory for it.

Numba's own cache watches one source file, fails in a read-only install, and takes nearly as long
to load as to compile. Here the cache key covers all the source, and any failure recompiles.
"""

import hashlib
import inspect
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FunctionType

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

CACHE_DIRECTORY_VARIABLE = "EVIBALD_KERNEL_CACHE"

# A child forked while another thread compiles would inherit a lock that nobody releases.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def compile_function(
    function: Callable[..., object], signature: object, variant: str, **options: object
) -> CompileResult:
    """Compile `function`. The `entry_point` releases the GIL, and does not check argument types.

    `variant` distinguishes the closures of one function. The function must not allocate.
    """
    path = None
    if directory := os.environ.get(CACHE_DIRECTORY_VARIABLE):
        fingerprint = _compute_fingerprint(inspect.getfile(function))
        key = f"{fingerprint}{function.__name__}{signature}{variant}"
        path = Path(directory, hashlib.sha256(key.encode()).hexdigest()[:32])
        # Symbols are otherwise numbered within a process, and would collide with another's.
        function = FunctionType(
            function.__code__, function.__globals__, closure=function.__closure__
        )
        function.__qualname__ = f"kernel_{path.name}"
    with _defer_signals(), global_compiler_lock:
        if path is not None:
            with suppress(Exception):
                return _load_kernel(path)
        dispatcher = numba.njit(nogil=True, _nrt=False, no_cfunc_wrapper=True, **options)(function)
        dispatcher.compile(signature)
        (result,) = dispatcher.overloads.values()
        if path is not None:
            with suppress(OSError):
                _save_kernel(result, path)
    return result


@cache
def _compute_fingerprint(source: str) -> str:
    """Hash everything that the machine code depends on."""
    processor = cpu_target.target_context.codegen().magic_tuple()
    # joblib sets the thread count of its workers, which would otherwise share no kernel with us.
    environment = {**os.environ, "NUMBA_NUM_THREADS": ""}
    settings = sorted(item for item in environment.items() if item[0].startswith("NUMBA_"))
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    digest = hashlib.sha256(repr((processor, settings, versions)).encode())
    for path in [Path(source), *sorted(Path(__file__).parents[1].rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _load_kernel(path: Path) -> CompileResult:
    content = path.read_bytes()
    if hashlib.sha256(content[32:]).digest() != content[:32]:
        raise ValueError(f"{path} does not match its checksum")
    return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(content[32:]))


def _save_kernel(result: CompileResult, path: Path) -> None:
    content = serialize.dumps(result._reduce())
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        partial.replace(path)


@contextmanager
def _defer_signals() -> Iterator[None]:
    """LLVM calls back through ctypes, which would print a Ctrl-C and then drop it."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {n: signal.getsignal(n) for n in signal.valid_signals()} if is_main else {}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    received: list[int] = []
    for number in handlers:
        signal.signal(number, lambda caught, _frame: received.append(caught))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in received:
            signal.raise_signal(caught)
