"""Running a study: validate the arguments, find the missing runs, and store each when it ends."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from al_experiments.acquisition.picking import Strategy
from al_experiments.acquisition.strategies import (
    get_base_strategies,
    get_built_in_strategies,
    resolve_strategy,
)
from al_experiments.data.datasets import Dataset
from al_experiments.data.loading import load_data
from al_experiments.data.scaling import PreparedData, prepare_data
from al_experiments.learners.interface import CustomComponents, Loss, ModelFactory, OptimizerFactory
from al_experiments.learners.kinds import LEARNERS
from al_experiments.runtime.processes import count_physical_cores
from al_experiments.runtime.torch_state import configure_torch
from al_experiments.study import executors, writer
from al_experiments.study.fingerprints import compute_fingerprint
from al_experiments.study.loop import Job, RunSpec
from al_experiments.study.protocol import Protocol, load_protocol, read_explicit_settings
from al_experiments.study.training import Trainer
from analysis.studies import stored
from analysis.studies.results import load_results
from approx.backends.threads import split_range

JOBS_PER_GPU = 3
MAX_COLLAPSED_SHARE = 0.5


class StudyError(RuntimeError):
    """Some runs failed. The others are stored."""


def run_study(
    data: str | Path | Dataset,
    protocol: str | Path | Protocol = "paper",
    *,
    out: str | Path,
    strategies: Sequence[str | Strategy] | None = None,
    model: ModelFactory | None = None,
    loss: Loss | str | None = None,
    optimizer: OptimizerFactory | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[float], None] = lambda share: None,
    **overrides: object,
) -> pd.DataFrame:
    """Execute the runs that `out` lacks, and return all results of the study.

    Parameters
    ----------
    data
        `digits`, `cifar10`, a path or a `Dataset`.
    protocol
        A built-in name, a TOML file or a `Protocol`. Keywords such as `seeds` override it.
    out
        The study's directory. More seeds or strategies extend it; other settings are refused.
    strategies
        Names as in docs/studies.md, or a `Strategy` with a score or a pick of your own.
    model
        `model(sample_shape, classes)` returns a new torch module, instead of the built-in MLP.
    loss
        `loss(logits, labels)` returns each sample's loss or their mean. Or a built-in one's name.
    optimizer
        `optimizer(parameters)` returns a new torch optimiser, instead of Adam.
    device
        `cpu`, `cuda` or `cuda:N`; by default CUDA when it is present.
    workers
        Jobs at a time; by default one per core, or three on a GPU.
    scheduler
        The address of a Dask scheduler, whose workers then do the runs.
    progress
        Called with the completed fraction of the work.

    Returns
    -------
    DataFrame
        As from `analysis.load_results`.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as out:
    ...     results = run_study("two-gaussians", "logistic", out=out, seeds=1, rounds=2)
    >>> results.labels.unique().tolist()
    [2, 3, 4]
    """
    if isinstance(loss, str):
        overrides["loss"], loss = loss, None
    explicit = read_explicit_settings(protocol) | overrides
    protocol, custom = (
        load_protocol(protocol, **overrides),
        CustomComponents(model, loss, optimizer),
    )
    protocol.require_applicable(explicit, custom)
    resolved = _resolve_strategies(
        protocol.strategies if strategies is None else strategies, protocol.learner
    )
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1; got {workers}")
    if workers is not None and scheduler is not None:
        raise ValueError(
            f"workers does not apply with a scheduler, which has its own; got {workers}"
        )
    dataset, directory = load_data(data), Path(out).expanduser()
    # Hash first: planning runs the components, which may change values that they reference.
    parts = {"model": None} | {
        "own_loss" if name == "loss" else name: compute_fingerprint(getattr(custom, name))
        for name in custom.names
    }
    custom_strategies = [
        s for s in resolved if s not in get_built_in_strategies(protocol.learner).values()
    ]
    scorers = {
        s.name: compute_fingerprint(s[1:]) if s in custom_strategies else None for s in resolved
    }
    code = custom, *custom_strategies
    check = partial(_require_same_code, code, compute_fingerprint(code, includes_state=False))
    with configure_torch():
        trainers = _plan_trainers(
            dataset, protocol, resolved, custom, device, remote=scheduler is not None
        )
        first = next(iter(trainers.values()))
        prepared = prepare_data(dataset, protocol.validation_size, first.plan.precision)
    settings = protocol.get_stored_settings() | parts
    if "precision" in settings:
        settings["precision"] = first.plan.precision

    with writer.open_study(directory, settings, dataset.describe_content()) as finished:
        missing = _list_missing_runs(resolved, scorers, protocol, finished)
        jobs = list(_group_runs(missing, protocol, trainers))
        failures = []
        for outcome in _execute_jobs(prepared, jobs, workers, scheduler, check, progress):
            if outcome.error is not None:
                failures.append((jobs[outcome.job].runs, outcome.error))
            for document in outcome.documents:
                writer.save_run(directory, {**document, "scorer": scorers[document["strategy"]]})

    if failures:
        (run, *_), error = failures[0]
        raise StudyError(
            f"{sum(len(runs) for runs, _ in failures)} of {len(missing)} runs failed, and the rest "
            f"are stored; {run.strategy.name} with seed {run.seed}: {error}"
        ) from error
    results = load_results(directory)
    _warn_of_collapse(results)
    return results


def _resolve_strategies(strategies: Sequence[str | Strategy], learner: str) -> list[Strategy]:
    base = get_base_strategies(learner)
    if isinstance(strategies, str | Strategy) or not strategies:
        raise ValueError(
            f"strategies must be a list of at least one of {', '.join(base)}; got {strategies!r}"
        )
    resolved: dict[str, Strategy] = {}
    for strategy in (resolve_strategy(strategy, learner) for strategy in strategies):
        if (base | resolved).get(strategy.name, strategy) != strategy:
            raise ValueError(
                f"strategies must have distinct names; {strategy.name!r} is taken by "
                "another strategy"
            )
        resolved[strategy.name] = strategy
    return list(resolved.values())


def _plan_trainers(
    dataset: Dataset,
    protocol: Protocol,
    strategies: Sequence[Strategy],
    custom: CustomComponents,
    device: str,
    remote: bool,
) -> dict[str | None, Trainer]:
    """Plan a trainer for each family in use, slowest first so that workers finish together."""
    rows = len(dataset.train_labels) - protocol.validation_size
    if protocol.initial_labels > rows:
        raise ValueError(
            f"initial_labels ({protocol.initial_labels}) and validation_size "
            f"({protocol.validation_size}) exceed the {len(dataset.train_labels)} training samples"
        )
    shape, used = (rows, *dataset.train_inputs.shape[1:]), {s.family for s in strategies}
    return {
        family: Trainer.from_task(
            protocol.learner,
            protocol.create_task(family, custom, shape, dataset.classes),
            device,
            remote,
        )
        for family in reversed(list(LEARNERS[protocol.learner].families))
        if family in used
    }


def _list_missing_runs(
    strategies: Sequence[Strategy],
    scorers: Mapping[str, str | None],
    protocol: Protocol,
    finished: Sequence[stored.RunRecord],
) -> list[RunSpec]:
    for run in finished:
        name = run["strategy"]
        if name in scorers and scorers[name] != run.get("scorer"):
            reason = writer.describe_code_change(run.get("scorer"))
            raise ValueError(f"stored runs of {name} used another function: it {reason}; rename it")
    done = {(run["strategy"], run["seed"]) for run in finished}
    seeds = range(protocol.first_seed, protocol.first_seed + protocol.seeds)
    runs = itertools.starmap(RunSpec, itertools.product(strategies, seeds))
    return [run for run in runs if (run.strategy.name, run.seed) not in done]


def _require_same_code(code: object, expected: str) -> None:
    """A cluster's workers outlive an edit, and keep the modules that they have imported."""
    if compute_fingerprint(code, includes_state=False) != expected:
        raise ValueError("your own code is different on a worker; restart the workers")


def _group_runs(
    runs: Sequence[RunSpec], protocol: Protocol, trainers: Mapping[str | None, Trainer]
) -> Iterator[Job]:
    for family, trainer in trainers.items():
        family_runs = [run for run in runs if run.strategy.family == family]
        for part in split_range(len(family_runs), trainer.plan.runs_together):
            yield Job(family_runs[part], protocol, trainer)


def _execute_jobs(
    data: PreparedData,
    jobs: Sequence[Job],
    workers: int | None,
    scheduler: str | None,
    check: Callable[[], None],
    progress: Callable[[float], None],
) -> Iterator[executors.Outcome]:
    if not jobs:
        return
    fractions, sizes = [0.0] * len(jobs), [len(job.runs) for job in jobs]

    def report_progress(index: int, fraction: float = 1 / (jobs[0].protocol.rounds + 1)) -> None:
        fractions[index] = min(1.0, fractions[index] + fraction)
        progress(sum(map(math.prod, zip(fractions, sizes, strict=True))) / sum(sizes))

    plan = jobs[0].trainer.plan
    on_cpu = plan.device == "cpu"
    default_workers = count_physical_cores() if on_cpu else JOBS_PER_GPU
    workers = min(workers or (1 if plan.is_quick else default_workers), len(jobs))
    if scheduler is not None:
        outcomes = executors.run_on_cluster(data, jobs, scheduler, check)
    elif workers == 1:
        outcomes = executors.run_serially(data, jobs, report_progress)
    elif on_cpu:
        outcomes = executors.run_in_processes(data, jobs, workers)
    else:
        outcomes = executors.run_in_threads(data, jobs, workers, report_progress)
    for outcome in outcomes:
        yield outcome
        report_progress(outcome.job, 1.0)


def _warn_of_collapse(results: pd.DataFrame) -> None:
    if "collapsed_share" not in results:
        return
    for strategy, share in results.groupby("strategy").collapsed_share.max().items():
        if share > MAX_COLLAPSED_SHARE:
            warnings.warn(
                f"the evidence of {strategy} collapsed for up to {share:.0%} of the pool, so some "
                "of its rankings mean little; see the column collapsed_share",
                stacklevel=3,
            )
