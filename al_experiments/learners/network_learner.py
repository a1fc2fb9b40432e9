"""What all neural learners share: settings, losses, and conversion of logits to predictions."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

import approx
from al_experiments.learners import heads
from al_experiments.learners.interface import Learner, Task
from al_experiments.learners.predictions import Dirichlet, Draws, Positions
from al_experiments.runtime.validation import (
    Count,
    Flag,
    Positive,
    Settings,
    constrain_choice,
    constrain_integer,
    constrain_real,
)
from approx.backends.torch.fusion import uncompiled
from approx.dirichlet.losses import LOSSES
from approx.dirichlet.training import compute_loss_gradient

DIVERGED = "training diverged to non-finite outputs; lower the learning rate"
Widths = Annotated[
    tuple[Annotated[int, constrain_integer(1, 65_536)], ...],
    Field(max_length=100, description="a list of at most 100 widths of up to 65,536"),
]


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    # Stated by the paper.
    epochs: Annotated[int, constrain_integer(1, 100_000)] = 50
    batch_size: Count = 32
    ensemble_size: Annotated[int, constrain_integer(2, 1000)] = 5

    # Left out by the paper, and chosen here.
    hidden: Widths = (256, 128)
    head: Annotated[str, constrain_choice(approx.HEADS)] = "softplus+1"
    loss: Annotated[str, constrain_choice(LOSSES)] = "type-ii"
    kl_weight: Annotated[float, constrain_real("a number from 0 up", ge=0)] = 0.0
    kl_annealing_epochs: Annotated[int, constrain_integer(0, 100_000)] = 10
    learning_rate: Positive = 1e-3
    dropout_rate: Annotated[float, constrain_real("a number between 0 and 1", gt=0, lt=1)] = 0.3
    dropout_passes: Annotated[int, constrain_integer(2, 1000)] = 20
    warm_start: Flag = False
    precision: Annotated[str, constrain_choice(("auto", "float32", "bfloat16", "tf32"))] = "auto"


def get_member_count(task: Task) -> int:
    return task.settings.ensemble_size if task.family == "ensemble" else 1


def get_dropout_rate(task: Task) -> float:
    return task.settings.dropout_rate if task.family == "dropout" else 0.0


class NetworkLearner(Learner):
    """Evidential networks, or softmax ones with dropout or in an ensemble."""

    def __init__(self, task: Task, inputs: Tensor, seeds: Sequence[int]) -> None:
        super().__init__(task, inputs, seeds)
        self.settings: NetworkSettings = task.settings
        self.members, self.round = get_member_count(task), 0

    @abstractmethod
    def compute_logits(self, run: int, inputs: Tensor) -> Tensor:
        """(members, samples, classes), with dropout off."""

    @abstractmethod
    def compute_dropout_logits(self, run: int, inputs: Tensor, block: int | None) -> Tensor:
        """(passes, samples, classes), with dropout on."""

    def predict(self, run: int, inputs: Tensor, block: int | None = 0) -> Dirichlet | Draws:
        if self.task.family == "dropout":
            logits = _require_finite(self.compute_dropout_logits(run, inputs, block))
        else:
            logits = _require_finite(self.compute_logits(run, inputs))
        if self.task.family != "evidential":
            return Draws(logits.softmax(-1, dtype=torch.float64))
        head = self.settings.head
        return Dirichlet(
            heads.compute_scoring_alpha(logits[0], head).numpy(force=True), approx.HEADS[head].prior
        )

    def predict_log_probabilities(self, run: int, inputs: Tensor) -> Tensor:
        logits = _require_finite(self.compute_logits(run, inputs))
        if self.task.family == "evidential":
            logits = heads.compute_log_alpha(logits, self.settings.head)
        return logits.double().log_softmax(-1)

    def scatter_by_row(self, rows: Positions, values: NDArray[Any]) -> Tensor:
        """Return a device tensor with `values` at the pool's `rows`, and 0 elsewhere."""
        table = np.zeros(len(self.inputs), values.dtype)
        table[rows] = values
        return torch.from_numpy(table).to(self.inputs.device)

    def get_kl_weight(self, epoch: int) -> float:
        """Return the weight, which rises linearly from 0 in each round."""
        annealing = self.settings.kl_annealing_epochs
        return self.settings.kl_weight * (min(1.0, epoch / annealing) if annealing else 1.0)

    def compute_losses(self, logits: Tensor, labels: Tensor, kl_weight: Tensor | float) -> Tensor:
        if self.task.family != "evidential":
            return -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        head, weight = self.settings.head, kl_weight if self.settings.kl_weight else 0
        logits = heads.limit_training_logits(logits, head)
        try:
            with uncompiled():
                return approx.evidential_loss(
                    logits, labels, head=head, loss=self.settings.loss, kl_weight=weight, workers=1
                )
        except approx.InvalidAlphaError as error:
            raise ValueError(DIVERGED) from error

    def compute_logit_gradients(
        self, logits: Tensor, labels: Tensor, kl_weight: Tensor, weights: Tensor | None
    ) -> Tensor:
        """Differentiate each model's mean loss by logits of shape (models, batch, classes)."""
        head, scale = self.settings.head, 1 / labels.shape[1]
        if not (
            logits.is_cpu and self.task.family == "evidential" and heads.accepts_any_logit(head)
        ):
            with torch.enable_grad():
                values = self.compute_losses(logits.requires_grad_(), labels, kl_weight)
                total = (values if weights is None else values * weights).sum() * scale
            return torch.autograd.grad(total, logits)[0]
        # Bypassing autograd saves a tenth of a step.
        scales = np.full(labels.shape, scale) if weights is None else weights.numpy() * scale
        arguments = logits.numpy().astype(np.float64), labels.numpy(), scales
        try:
            gradients = compute_loss_gradient(
                *arguments, head, self.settings.loss, float(kl_weight)
            )
        except approx.InvalidAlphaError as error:
            raise ValueError(DIVERGED) from error
        return torch.from_numpy(gradients.astype(np.float32))


def _require_finite(logits: Tensor) -> Tensor:
    if not torch.stack(logits.aminmax()).isfinite().all():
        raise ValueError(DIVERGED)
    return logits
