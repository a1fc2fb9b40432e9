"""The active-learning loop: train, evaluate, pick a batch, label it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

import approx
from al_experiments.acquisition.picking import Picks, Strategy
from al_experiments.acquisition.pool import Pool, Samples
from al_experiments.data.scaling import PreparedData, convert_to_tensor
from al_experiments.learners.interface import LabelledRows, Learner, split_prediction_rows
from al_experiments.learners.kinds import LEARNERS
from al_experiments.learners.predictions import Dirichlet
from al_experiments.runtime import hardware
from al_experiments.runtime.randomness import Purpose, Streams
from al_experiments.runtime.torch_state import configure_torch
from al_experiments.study.protocol import Protocol
from al_experiments.study.training import Trainer
from analysis.remainder.auditing import audit_scores
from analysis.remainder.pairs import Comparison, PairLabels
from analysis.studies import stored

MIN_EVIDENCE = 1e-3
"""A sample whose α all lie within this of the head's prior has collapsed."""


class RunSpec(NamedTuple):
    strategy: Strategy
    seed: int


@dataclass(frozen=True)
class Job:
    """Runs of one family that advance together."""

    runs: Sequence[RunSpec]
    protocol: Protocol
    trainer: Trainer


def run_job(
    data: PreparedData, job: Job, after_round: Callable[[], None] = lambda: None
) -> list[stored.RunRecord]:
    protocol, runs, trainer, plan = job.protocol, job.runs, job.trainer, job.trainer.plan
    groups = data.pool_labels if protocol.balanced_start else np.zeros_like(data.pool_labels)
    first = np.stack(
        [draw_initial_labels(groups, protocol.initial_labels, run.seed) for run in runs]
    )
    labelled, histories = first, [list[stored.RoundRecord]() for _ in runs]

    with configure_torch(plan.device, plan.precision):
        samples = Samples(convert_to_tensor(data.pool, plan.device), data.sample_shape)
        test_inputs = convert_to_tensor(data.held_out, plan.device)
        test_labels = convert_to_tensor(data.held_out_labels, plan.device)
        learner = trainer.build_learner(samples.inputs, [run.seed for run in runs])
        for round_index in range(protocol.rounds + 1):
            is_last = round_index == protocol.rounds
            size = 0 if is_last else min(protocol.query_size, len(data.pool) - labelled.shape[1])
            stopwatch = Stopwatch(plan.device)
            learner.fit(LabelledRows(labelled, data.pool_labels[labelled]), round_index)
            train_seconds = stopwatch.record_lap() / len(runs)
            picked = np.empty((len(runs), size), np.intp)
            for index, (run, run_labelled) in enumerate(zip(runs, labelled, strict=True)):
                stopwatch.record_lap()
                record: dict[str, object] = {"round": round_index, "labels": len(run_labelled)}
                record |= evaluate_learner(learner, index, test_inputs, test_labels, plan.draws)
                record |= {"train_seconds": train_seconds, "eval_seconds": stopwatch.record_lap()}
                record["query_seconds"] = 0.0
                if size:
                    streams = Streams(run.seed, round_index)
                    model = trainer.bind_model(learner, index, round_index)
                    rng = streams.create_numpy_rng(Purpose.PICKS)
                    rows, subset, labelled_indices = sample_candidates(
                        samples, run_labelled, protocol.candidates, rng
                    )
                    pool = Pool(
                        subset, model, labelled_indices, data.pool_labels[run_labelled], rng
                    )
                    picks = trainer.acquire_batch(run.strategy, pool, size, streams)
                    picked[index] = rows[pool.unlabelled[picks.positions]]
                    record["query_seconds"] = stopwatch.record_lap()
                    record |= diagnose_ranking(run, trainer, pool, picks)
                record["picks"] = data.pool_rows[picked[index]].tolist()
                histories[index].append(cast(stored.RoundRecord, record))
            after_round()
            if not size:
                break
            labelled = np.hstack([labelled, picked])

    return [
        stored.RunRecord(
            format_version=stored.FORMAT_VERSION,
            strategy=run.strategy.name,
            seed=run.seed,
            family=trainer.task.family,
            environment=hardware.collect_environment(plan.device, plan.precision),
            runs_trained_together=len(runs),
            first_labels=data.pool_rows[rows].tolist(),
            rounds=history,
        )
        for run, rows, history in zip(runs, first, histories, strict=True)
    ]


def draw_initial_labels(labels: NDArray[np.int64], count: int, seed: int) -> NDArray[np.intp]:
    """Draw `count` random rows, round-robin over the classes."""
    shuffled = Streams(seed).create_numpy_rng(Purpose.FIRST_LABELS).permutation(len(labels))
    by_class = np.argsort(labels[shuffled], kind="stable")
    grouped = labels[shuffled][by_class]
    rank = np.arange(len(labels)) - np.searchsorted(grouped, grouped)
    return shuffled[by_class[np.lexsort((by_class, rank))[:count]]]


def sample_candidates(
    samples: Samples, labelled: NDArray[np.intp], count: int, rng: np.random.Generator
) -> tuple[NDArray[np.intp], Samples, NDArray[np.intp]]:
    """Return the candidate rows, their samples, and the labelled rows' indices in them."""
    rows = np.arange(len(samples.inputs))
    if not 0 < count < len(rows) - len(labelled):
        return rows, samples, labelled.copy()
    rows = np.concatenate([labelled, rng.choice(np.delete(rows, labelled), count, replace=False)])
    return rows, Samples(samples.inputs[rows], samples.sample_shape), np.arange(len(labelled))


def evaluate_learner(
    learner: Learner, run: int, inputs: torch.Tensor, labels: torch.Tensor, draws: int
) -> dict[str, float]:
    """Return accuracy and log-loss of the first member and, for an ensemble, of the average."""
    metrics = defaultdict[str, float](float)
    for block in split_prediction_rows(len(labels), draws * learner.task.classes):
        members, truth = learner.predict_log_probabilities(run, inputs[block]), labels[block]
        predictors = {"": members[0]}
        if len(members) > 1:
            predictors["ensemble_"] = members.logsumexp(0) - math.log(len(members))
        for prefix, log_p in predictors.items():
            mean_loss = float(torch.nn.functional.nll_loss(log_p, truth))
            correct_count = int(torch.count_nonzero(log_p.max(1).indices == truth))
            metrics[f"{prefix}accuracy"] += correct_count / len(labels)
            metrics[f"{prefix}log_loss"] += mean_loss * (len(truth) / len(labels))
    return metrics


def diagnose_ranking(run: RunSpec, trainer: Trainer, pool: Pool, picks: Picks) -> dict[str, object]:
    """Return metrics of whether the ranking is informative: ties, collapse and the audit."""
    metrics: dict[str, object] = {} if picks.ties is None else {"ties": picks.ties}
    prediction = LEARNERS[trainer.learner].families[trainer.task.family]
    if prediction is not Dirichlet or not (metrics or run.strategy.audited):
        return metrics
    has_evidence, exact, taylor = [], [], []
    for part in cast(Iterator[Dirichlet], pool.prediction_blocks()):
        has_evidence.append((part.alpha > part.prior + MIN_EVIDENCE).any(axis=1))
        if run.strategy.audited:
            exact.append(approx.bald(part.alpha))
            taylor.append(approx.taylor_bald(part.alpha))
    metrics["collapsed_share"] = 1 - float(np.concatenate(has_evidence).mean())
    if run.strategy.audited:
        scores, size = (np.concatenate(exact), np.concatenate(taylor)), len(picks.positions)
        metrics["audit"] = audit_scores(
            Comparison(*scores), PairLabels(), trainer.task.classes, size, seed=run.seed
        ).figures()
    return metrics


class Stopwatch:
    def __init__(self, device: str) -> None:
        self._device, self._last = device, 0.0
        self.record_lap()

    def record_lap(self) -> float:
        """Wait for the device, and return the seconds since the last lap."""
        if self._device != "cpu":
            torch.cuda.current_stream().synchronize()
        previous, self._last = self._last, time.perf_counter()
        return self._last - previous
