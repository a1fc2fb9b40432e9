"""The contrast and the mutual similarity of the images in a strategy's batches."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from approx.backends.threads import split_range

FILE_NAME = "diagnosis.json"
STRATEGIES, SHOWN_PICKS = ("evi-bald", "margin", "random"), 16


class Diagnosis(NamedTuple):
    batches: pd.DataFrame
    """By strategy and round, the mean over seeds of a batch's `contrast` and `likeness`."""
    first_picks: dict[str, NDArray[np.number]]
    """Each strategy's first images, in the first round of its first seed."""

    def to_json(self) -> str:
        picks = {name: images.tolist() for name, images in self.first_picks.items()}
        return json.dumps({"batches": self.batches.to_dict("list"), "first_picks": picks})


def read_diagnosis(directory: Path) -> Diagnosis | None:
    if not (directory / FILE_NAME).exists():
        return None
    stored = json.loads((directory / FILE_NAME).read_bytes())
    picks = {name: np.array(images) for name, images in stored["first_picks"].items()}
    return Diagnosis(pd.DataFrame(stored["batches"]), picks)


def diagnose_batches(results: pd.DataFrame, images: NDArray[np.number]) -> Diagnosis:
    """Measure the batches in `results`. `images` is the training set, with channels first.

    An image's contrast is the percentile of its norm, once standardised as the model sees it. A
    batch has the median of those, and its likeness is the mean cosine between two of its images.
    """
    rounds = results[results.picks.map(len) > 1]
    if set(STRATEGIES) & set(rounds.strategy):
        rounds = rounds[rounds.strategy.isin(STRATEGIES)]
    if images.ndim != 4 or not len(rounds):
        raise ValueError(
            "a diagnosis needs a study of images, with batches of two or more; got inputs of "
            f"shape {images.shape} and {len(rounds)} such batches"
        )
    sample = images[:: len(images) // 5000 + 1]
    mean, std = (statistic(sample, (0, 2, 3), keepdims=True) for statistic in (np.mean, np.std))

    def standardise_images(rows: slice | list[int]) -> NDArray[np.float64]:
        values = (images[rows] - mean) / np.where(std, std, 1)
        return values.reshape(len(values), -1)

    norms = np.concatenate(
        [np.linalg.norm(standardise_images(x), axis=1) for x in split_range(len(images), 256)]
    )
    percentiles = 100 * pd.Series(norms).rank(pct=True).to_numpy()

    def compute_mean_cosine(rows: list[int]) -> float:
        total = (standardise_images(rows) / norms[rows, None].clip(1e-300)).sum(axis=0)
        return float(total @ total - len(rows)) / (len(rows) * (len(rows) - 1))

    metrics = rounds.assign(
        contrast=[np.median(percentiles[rows]) for rows in rounds.picks],
        likeness=rounds.picks.map(compute_mean_cosine),
    )
    means = metrics.groupby(["strategy", "round"], as_index=False)[["contrast", "likeness"]].mean()
    first = rounds.groupby("strategy").picks.first()
    return Diagnosis(means, {str(name): images[rows[:SHOWN_PICKS]] for name, rows in first.items()})
