"""One model outside a study, trained on the labelled rows of an array."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from al_experiments.acquisition.pool import Pool, Samples
from al_experiments.data.datasets import Dataset
from al_experiments.data.scaling import Scaling, convert_to_tensor, create_pool_mask
from al_experiments.learners.interface import (
    CustomComponents,
    LabelledRows,
    Loss,
    ModelFactory,
    OptimizerFactory,
)
from al_experiments.learners.kinds import LEARNERS
from al_experiments.learners.predictions import Dirichlet, Positions
from al_experiments.runtime.randomness import Purpose, Streams
from al_experiments.runtime.torch_state import configure_torch
from al_experiments.study.protocol import Protocol, load_protocol
from al_experiments.study.training import Trainer
from approx.backends.validation import Floats

STEPS_PER_EPOCH, MAX_BATCH_SIZE, SAMPLES_SEEN, MIN_EPOCHS = 64, 512, 250_000, 3


def get_default_schedule(label_count: int) -> dict[str, Any]:
    """Scale the paper's schedule: more labels get larger batches and fewer epochs."""
    paper = Protocol()
    batch_size = min(math.ceil(label_count / STEPS_PER_EPOCH), MAX_BATCH_SIZE)
    epochs = max(SAMPLES_SEEN // max(label_count, 1), MIN_EPOCHS)
    return {"batch_size": max(paper.batch_size, batch_size), "epochs": min(paper.epochs, epochs)}


def get_evidential_family(protocol: Protocol) -> str:
    """Return the learner's first family that predicts a Dirichlet."""
    for family, prediction in LEARNERS[protocol.learner].families.items():
        if prediction is Dirichlet:
            return family
    raise ValueError(f"the learner {protocol.learner} gives no alpha; expected an evidential one")


class SingleModel:
    """Scales by all rows of `inputs`, and trains on some. Use it inside `configure_torch()`."""

    def __init__(
        self,
        inputs: NDArray[np.number],
        classes: int,
        protocol: Protocol,
        family: str | None,
        streams: Streams,
        custom: CustomComponents = CustomComponents(),
        copy: bool = True,
    ) -> None:
        task = protocol.create_task(family, custom, inputs.shape, classes)
        self.trainer, self.streams = Trainer.from_task(protocol.learner, task), streams
        self._scaling = Scaling.from_inputs(inputs)
        self._samples = Samples(self._standardise_inputs(inputs, copy), task.sample_shape)
        self._learner = self.trainer.build_learner(self._samples.inputs, [streams.seed])

    def fit(
        self, rows: Positions, labels: NDArray[np.int64], weights: Floats | None = None
    ) -> None:
        """Train on `rows` of the inputs. `weights` scale their losses."""
        labelled = LabelledRows(
            rows[None], labels[None], None if weights is None else weights[None]
        )
        self._learner.fit(labelled, self.streams.round)

    def create_pool(self, labelled: Positions, labels: NDArray[np.int64]) -> Pool:
        """Return the rows other than `labelled` as a pool, with this model."""
        trained = self.trainer.bind_model(self._learner, 0, self.streams.round)
        return Pool(
            self._samples, trained, labelled, labels, self.streams.create_numpy_rng(Purpose.PICKS)
        )

    def predict_alpha(self, inputs: NDArray[np.number]) -> Floats:
        """Return an evidential model's α for unstandardised rows."""
        return np.asarray(self._learner.predict(0, self._standardise_inputs(inputs)))

    def _standardise_inputs(self, inputs: NDArray[np.number], copy: bool = True) -> Tensor:
        return convert_to_tensor(
            self._scaling.standardise(inputs, self.trainer.plan.precision, copy)
        )


def pool_alpha(
    dataset: Dataset,
    protocol: str | Path | Protocol,
    labelled: Sequence[int],
    seed: int = 0,
    round_index: int = 0,
    *,
    model: ModelFactory | None = None,
    loss: Loss | None = None,
    optimizer: OptimizerFactory | None = None,
) -> Floats:
    """Train a new evidential model on some training rows, and predict α for the other rows.

    Given a CPU run's labels in the order of picking, this is that run's model in that round, unless
    the run had a warm start.

    Parameters
    ----------
    dataset, protocol, model, loss, optimizer
        As in `run_study`.
    labelled
        Indices of training rows, such as those from `analysis.labelled_rows`.
    seed, round_index
        They fix the initial weights and the order of the batches.

    Returns
    -------
    ndarray
        α of the unlabelled pool, of shape (samples, classes).

    Examples
    --------
    >>> from al_experiments import load_data
    >>> pool_alpha(load_data("two-gaussians"), "paper", [0, 1]).shape
    (198, 2)
    """
    protocol = load_protocol(protocol)
    rows = np.flatnonzero(create_pool_mask(dataset, protocol.validation_size))
    if not (len(labelled) and np.isin(labelled, rows).all()):
        raise ValueError(f"labelled must be one or more rows of the pool; got {np.array(labelled)}")
    inputs, positions = dataset.train_inputs[rows], np.searchsorted(rows, labelled)
    family, custom = get_evidential_family(protocol), CustomComponents(model, loss, optimizer)
    with configure_torch():
        single_model = SingleModel(
            inputs, dataset.classes, protocol, family, Streams(seed, round_index), custom
        )
        single_model.fit(positions, dataset.train_labels[rows[positions]])
        return np.delete(single_model.predict_alpha(inputs), positions, axis=0)
