"""Selection of the next rows to label in a partly labelled data set."""

import warnings
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

import approx
from al_experiments.acquisition.picking import Strategy
from al_experiments.acquisition.strategies import RECOMMENDED, find_learner, resolve_strategy
from al_experiments.data.arrays import align_rows, check_inputs
from al_experiments.data.encoding import encode_features
from al_experiments.learners.interface import CustomComponents, Loss, ModelFactory, OptimizerFactory
from al_experiments.learners.kinds import LEARNERS
from al_experiments.learners.predictions import Dirichlet
from al_experiments.runtime.randomness import Streams
from al_experiments.runtime.torch_state import configure_torch
from al_experiments.runtime.validation import Count, Seed, validate_value
from al_experiments.study import labelling_progress
from al_experiments.study.protocol import Protocol, load_protocol, read_explicit_settings
from al_experiments.study.single_model import SingleModel, get_default_schedule
from analysis.files.labelled_table import convert_frame
from analysis.files.labels import (
    UNLABELLED,
    Classes,
    find_classes,
    require_discrete,
    require_no_pool_marker,
)

MAX_CLASSES = 10_000
STUDY_SETTINGS = (
    "strategies", "seeds", "first_seed", "initial_labels", "rounds", "query_size",
    "validation_size", "candidates", "balanced_start", "warm_start",
)  # fmt: skip
FAMILY_SETTINGS = {
    "evidential": ("head", "loss", "kl_weight", "kl_annealing_epochs"),
    "dropout": ("dropout_rate", "dropout_passes"),
    "ensemble": ("ensemble_size",),
}


def select(
    features: ArrayLike | pd.DataFrame,
    labels: Iterable[object] | Classes,
    batch_size: int = 64,
    *,
    strategy: str | Strategy = RECOMMENDED,
    protocol: str | Path | Protocol | None = None,
    seed: int = 0,
    unlabelled: ArrayLike | None = None,
    model: ModelFactory | None = None,
    loss: Loss | None = None,
    optimizer: OptimizerFactory | None = None,
    guesses: bool = False,
    note: Callable[[str], None] | None = None,
    copy: bool = True,
) -> pd.DataFrame:
    """Train on the labelled rows, and choose the unlabelled ones to label next.

    Parameters
    ----------
    features
        A table of numbers, or images; they need no scaling. A DataFrame may also have categories
        and missing values, and is read as docs/selecting.md says of a file.
    labels
        Numbers or text, one for each row. None, NaN and empty text mark the pool.
    batch_size
        The number of picks; all of the pool if it is smaller.
    strategy
        As in a study. Until two classes have a label, the rows are chosen by `coverage` alone.
    protocol
        The model's settings. By default they are `paper`'s, with shorter training for many labels.
    seed
        Fixes the model's weights and the breaking of ties.
    unlabelled
        Another marker of the pool, such as -1, or a list of them.
    model, loss, optimizer
        Custom components, as in `run_study`.
    guesses
        Whether to add the model's `guess` of each pick's class, and its `probability`.
    note
        Called with the label counts and a cross-validated accuracy, which trains more models.
    copy
        If False, float32 features may be overwritten, which saves their size in memory.

    Returns
    -------
    DataFrame
        The picks, first pick first: each one's `row`, counted from 0, and the strategy's `score`.
        An evidential model adds the five scores of `approx.decompose`. The index is that of the
        features, if they are a DataFrame.

    Examples
    --------
    >>> features = [[0.0], [0.1], [5.0], [9.9], [10.0]]
    >>> select(features, ["low", None, None, None, "high"], 1).row.tolist()
    [2]
    """
    batch_size = validate_value("batch_size", batch_size, Count)
    streams = Streams(validate_value("seed", seed, Seed))
    inputs = features if isinstance(features, pd.DataFrame) else check_inputs(features)
    if not isinstance(labels, Classes):
        markers = None if unlabelled is None else np.atleast_1d(unlabelled).tolist()
        labels = find_classes(align_rows(features, labels, "features and labels"), markers)
        if markers is None:
            require_no_pool_marker(labels)
    codes, names = labels
    if len(codes) != len(inputs):
        raise ValueError(f"the {len(inputs)} rows need one label or None each; got {len(codes)}")
    require_discrete(labels)
    if isinstance(inputs, pd.DataFrame):
        inputs = check_inputs(_encode_frame(inputs, codes))
    labelled = np.flatnonzero(codes != UNLABELLED)
    size = min(batch_size, len(codes) - len(labelled))
    settings = (
        get_default_protocol(strategy, len(labelled))
        if protocol is None
        else load_protocol(protocol)
    )
    resolved = resolve_strategy(strategy, settings.learner)
    custom = CustomComponents(model, loss, optimizer)
    require_effective(read_explicit_settings(protocol), settings, resolved, custom)
    has_alpha = LEARNERS[settings.learner].families[str(resolved.family)] is Dirichlet
    scores: dict[str, object] = dict.fromkeys(
        ["score", *approx.Decomposition._fields * has_alpha], np.nan
    )
    if guesses:
        scores |= {"guess": None, "probability": np.nan}
    if note is not None:
        note(labelling_progress.format_class_counts(labels))
    if not size:
        warnings.warn(
            "every row has a label; the pool is the rows with none; see `unlabelled`", stacklevel=2
        )
        return pd.DataFrame({"row": labelled[:0], **scores})
    if size < batch_size:
        warnings.warn(f"the batch is all that is left of the pool: {size}", stacklevel=2)
    if len(names) > MAX_CLASSES:
        raise ValueError(f"select takes at most {MAX_CLASSES:,} classes; got {len(names):,}")
    if len(names) < 2 and resolved.needs_model:
        warnings.warn(
            "scores need labels of two classes, so these rows were chosen only to cover the data",
            stacklevel=2,
        )
        resolved = resolve_strategy("coverage", settings.learner)

    with configure_torch():
        fitted = SingleModel(
            inputs, max(len(names), 2), settings, resolved.family, streams, custom, copy
        )
        if resolved.needs_model:
            fitted.fit(labelled, codes[labelled])
        pool = fitted.create_pool(labelled, codes[labelled])
        picks = fitted.trainer.acquire_batch(resolved, pool, size, streams)
        if picks.scores is not None:
            scores["score"] = picks.scores
        if resolved.needs_model:
            prediction = pool.predict_positions(picks.positions)
            if has_alpha:
                scores |= approx.decompose(np.asarray(prediction))._asdict()
            if guesses:
                probabilities = prediction.probabilities
                scores["guess"] = np.array(labels.format_names())[probabilities.argmax(1)]
                scores["probability"] = probabilities.max(1)
            if note is not None:
                note(labelling_progress.format_accuracy(fitted, pool))
    rows = pool.unlabelled[picks.positions]
    index = features.index[rows] if isinstance(features, pd.DataFrame) else None
    return pd.DataFrame({"row": rows, **scores}, index)


def require_effective(
    names: Collection[str], protocol: Protocol, strategy: Strategy, custom: CustomComponents
) -> None:
    """Raise if `select` would ignore a setting in `names` or a `custom` component."""
    protocol.require_applicable(names, custom)
    if ignored := [name for name in names if name in STUDY_SETTINGS]:
        raise ValueError(f"{ignored[0]} is a setting of a study, and does not apply to select")
    unused = {x for family, xs in FAMILY_SETTINGS.items() if family != strategy.family for x in xs}
    ignored = [x for x in names if x in unused] if strategy.needs_model else [*names, *custom.names]
    if ignored:
        raise ValueError(f"{ignored[0]} does not apply to the strategy {strategy.name}")


def _encode_frame(frame: pd.DataFrame, codes: NDArray[np.int64]) -> NDArray[np.floating]:
    table = convert_frame(frame, codes)
    if not table.is_unmodified:
        warnings.warn(table.summary, stacklevel=3)
    return encode_features(table)


def get_default_protocol(strategy: str | Strategy, label_count: int) -> Protocol:
    """Return the protocol of the strategy's learner, with a schedule for `label_count`."""
    protocol = load_protocol(learner=find_learner(strategy))
    schedule = get_default_schedule(label_count)
    return load_protocol(
        protocol, **{k: schedule[k] for k in schedule.keys() & protocol.get_stored_settings()}
    )
