"""The `timeout` of a check, which also stops a function under test that never returns."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from approx.interpreters.deadline import DeadlineExceeded, limit_time

DEFAULT_TIMEOUT = 60.0
GRACE_PERIOD = 0.5
"""Our own code polls the deadline, and has this many seconds to do so before it is interrupted."""


def validate_timeout(timeout: float) -> None:
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds; got {timeout}")


def describe_expiry(timeout: float) -> str:
    return f"The timeout of {timeout:g} s expired."


@contextmanager
def enforce_timeout(timeout: float) -> Iterator[None]:
    """Raise `DeadlineExceeded` in the block after `timeout` seconds.

    A call of compiled code is not interrupted, and the exception comes when it returns.
    """
    validate_timeout(timeout)
    thread_id = ctypes.c_ulong(threading.get_ident())
    lock, is_finished = threading.Lock(), threading.Event()

    def interrupt_thread() -> None:
        delay = min(timeout + GRACE_PERIOD, threading.TIMEOUT_MAX)
        while not is_finished.wait(delay):
            with lock:
                if not is_finished.is_set():
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        thread_id, ctypes.py_object(DeadlineExceeded)
                    )
            delay = GRACE_PERIOD

    watchdog = threading.Thread(target=interrupt_thread, name="check timeout", daemon=True)
    watchdog.start()
    try:
        with limit_time(timeout):
            yield
    finally:
        with lock:
            is_finished.set()
        watchdog.join()
