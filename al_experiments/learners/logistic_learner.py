"""Bayesian logistic regression as a learner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from al_experiments.learners.interface import LabelledRows, Learner, LearnerKind, Plan, Task
from al_experiments.learners.predictions import GaussianLogit
from al_experiments.runtime.validation import Positive, Settings
from approx import logistic
from approx.logistic import laplace

MAX_QUICK_ELEMENTS = 50_000


@dataclass(frozen=True, kw_only=True)
class LogisticSettings(Settings):
    prior_precision: Annotated[
        Positive | Literal["evidence"], Field(description="a positive number or 'evidence'")
    ] = 1.0


class LogisticLearner(Learner):
    def __init__(self, task: Task, inputs: Tensor, seeds: Sequence[int]) -> None:
        super().__init__(task, inputs, seeds)
        self._posteriors: dict[int, laplace.Posterior] = {}

    def fit(self, labelled: LabelledRows, round_index: int) -> None:
        precision = self.task.settings.prior_precision
        for run, (rows, targets) in enumerate(zip(labelled.rows, labelled.labels, strict=True)):
            inputs = self.inputs.numpy()[rows].astype(np.float64)
            if precision == "evidence":
                self._posteriors[run] = laplace.fit_posterior_by_evidence(
                    inputs, targets, intercept=True
                )
                continue
            # The optimum is unique, so starting from the last one only saves steps.
            start = self._posteriors[run].weights if run in self._posteriors else None
            self._posteriors[run] = laplace.fit(inputs, targets, precision, start, intercept=True)

    def predict(self, run: int, inputs: Tensor, block: int | None = 0) -> GaussianLogit:
        return GaussianLogit(*self._posteriors[run].logit_moments(inputs.numpy()))

    def predict_log_probabilities(self, run: int, inputs: Tensor) -> Tensor:
        moderated = logistic.moderated_logit(*self.predict(run, inputs).raw)
        # torch's log_softmax is slow on rows as short as these.
        normalizer = np.log1p(np.exp(-np.abs(moderated)))
        columns = [np.minimum(logit, 0) - normalizer for logit in (-moderated, moderated)]
        return torch.from_numpy(np.column_stack(columns)[None])


def plan_logistic(task: Task, device: str, remote: bool) -> Plan:
    if task.custom.names:
        raise ValueError(f"the logistic learner takes no custom {' or '.join(task.custom.names)}")
    if device not in ("auto", "cpu"):
        raise ValueError(f"device must be auto or cpu for the logistic learner; got {device!r}")
    if task.classes != 2:
        raise ValueError(f"the logistic learner needs 2 classes; the data has {task.classes}")
    return Plan(is_quick=task.rows * task.features < MAX_QUICK_ELEMENTS)


KIND = LearnerKind(LogisticSettings, {"logistic": GaussianLogit}, plan_logistic, LogisticLearner)
