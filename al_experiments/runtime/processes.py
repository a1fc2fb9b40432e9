"""Worker processes that end with the process that started them."""

import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager

import joblib

IDLE_TIMEOUT_SECONDS, POLL_SECONDS = 5, 0.2


def count_physical_cores() -> int:
    return int(joblib.cpu_count(only_physical_cores=True))


@contextmanager
def start_in_processes[Result](
    calls: Iterable[Callable[[], Result]], workers: int
) -> Iterator[Iterator[Result]]:
    """Start the calls, and give their results in order of completion. An error ends the workers.

    With one worker, each call runs in this process when its result is requested.
    joblib maps arrays into every worker, and can send functions defined in a notebook.
    """
    parallel = joblib.Parallel(
        workers,
        backend="loky",
        return_as="generator_unordered",
        batch_size=1,
        mmap_mode="r",
        idle_worker_timeout=IDLE_TIMEOUT_SECONDS,
        initializer=_watch_parent,
        # New arguments mean new workers: an earlier study's may hold a module that has changed.
        initargs=(os.getpid(), uuid.uuid4().hex),
    )
    try:
        with parallel:
            with _block_interrupts():
                results = parallel(joblib.delayed(call)() for call in calls)
            try:
                yield results
            except BaseException as error:  # noqa: BLE001
                # Closing the generator would also end the workers, but with a warning.
                results.throw(error)
    except BrokenExecutor as error:
        raise ChildProcessError(
            "a worker died, perhaps for lack of memory; finished runs are stored, so run the "
            "same study again, with fewer workers if necessary"
        ) from error


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Workers inherit the signal mask, so Ctrl-C reaches only this process, which ends them."""
    if os.name != "posix":
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _watch_parent(parent_id: int, _study: str) -> None:
    """End this worker, busy or idle, once the study's process is gone."""

    def poll_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=poll_parent, daemon=True).start()
