"""Where jobs run: in this process, on one GPU, in a process per core, or on a Dask cluster.

Workers return documents and write nothing, so they need no access to the study's directory.
"""

import threading
import traceback
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

lazy import distributed

from al_experiments.data.scaling import PreparedData
from al_experiments.runtime.processes import start_in_processes
from al_experiments.study.loop import Job, run_job
from analysis.studies import stored

CONNECT_TIMEOUT_SECONDS = 15


class Outcome(NamedTuple):
    job: int
    documents: Sequence[stored.RunRecord] = ()
    error: BaseException | None = None


def try_job(
    data: PreparedData, job: Job, index: int, after_round: Callable[[], None] = lambda: None
) -> Outcome:
    """Run `job`, and return any exception so that it does not stop the other jobs."""
    try:
        return Outcome(index, run_job(data, job, after_round))
    except Exception as error:  # noqa: BLE001
        error.add_note(traceback.format_exc())
        return Outcome(index, error=error)


def run_serially(
    data: PreparedData, jobs: Sequence[Job], after_round: Callable[[int], None]
) -> Iterator[Outcome]:
    for index, job in enumerate(jobs):
        yield try_job(data, job, index, partial(after_round, index))


def run_in_threads(
    data: PreparedData, jobs: Sequence[Job], workers: int, after_round: Callable[[int], None]
) -> Iterator[Outcome]:
    """Run jobs on one GPU, so that host work in one overlaps with device work in others."""
    is_cancelled = threading.Event()

    def report_round(index: int) -> None:
        if is_cancelled.is_set():
            raise InterruptedError
        after_round(index)

    with ThreadPoolExecutor(workers) as pool:
        futures = [
            pool.submit(try_job, data, job, index, partial(report_round, index))
            for index, job in enumerate(jobs)
        ]
        try:
            yield from (future.result() for future in as_completed(futures))
        finally:
            is_cancelled.set()
            pool.shutdown(cancel_futures=True)


def run_in_processes(data: PreparedData, jobs: Sequence[Job], workers: int) -> Iterator[Outcome]:
    calls = (partial(try_job, data, job, index) for index, job in enumerate(jobs))
    with start_in_processes(calls, workers) as outcomes:
        yield from outcomes


def run_on_cluster(
    data: PreparedData, jobs: Sequence[Job], scheduler: str, check: Callable[[], None]
) -> Iterator[Outcome]:
    """`check` runs on the worker before each job."""
    if not find_spec("distributed"):
        raise ValueError(f"scheduler {scheduler!r} needs Dask: install evibald's extra `cluster`")

    with distributed.Client(
        scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
    ) as client:
        # Scattered data is lost with its workers, but data inside a task can be sent again.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            shared = client.submit(lambda: data, key=f"data-{uuid.uuid4().hex}")
        futures = {
            client.submit(
                _wrap_job(job, index, check), shared, key=f"run-{uuid.uuid4().hex}"
            ): index
            for index, job in enumerate(jobs)
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            failed = future.status != "finished"
            index = futures.pop(future)
            outcome = Outcome(index, error=_get_error(future)) if failed else future.result()
            # Dask recomputes an unreleased result if its worker dies.
            future.release()
            yield outcome


def _wrap_job(job: Job, index: int, check: Callable[[], None]) -> Callable[[PreparedData], Outcome]:
    """Wrap `job` in a closure, since Dask traverses dataclasses and tuples in task arguments."""

    def run_checked(data: PreparedData) -> Outcome:
        check()
        return try_job(data, job, index)

    return run_checked


def _get_error(future: distributed.Future[Outcome]) -> BaseException:
    cancelled = ConnectionError("the cluster cancelled the run")
    return cancelled if future.cancelled() else future.exception() or cancelled
