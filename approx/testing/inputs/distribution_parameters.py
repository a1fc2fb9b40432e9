"""The default domains of a distribution's parameters, for a check against an expectation."""

from dataclasses import dataclass

import numpy as np

from approx.averages.record import Distribution
from approx.backends.validation import Floats
from approx.graph.nodes import RealArray
from approx.testing.inputs.arguments import Argument, Reals


@dataclass(frozen=True)
class Covariances(Argument):
    """An (n, K, K) array, with variances from 0.01 to 2 and the correlations ρ^|i − j|."""

    name = "covariance"

    def list_regimes(self) -> list[str]:
        return ["correlated"]

    def draw_rows(self, regime: str, points: Floats) -> Floats:
        deviations = np.sqrt(0.01 * 200 ** points[:, 1:])
        indices = np.arange(deviations.shape[1])
        correlations = (1.8 * points[:, :1, None] - 0.9) ** abs(indices - indices[:, None])
        return deviations[:, None] * deviations[..., None] * correlations

    def project_rows(self, rows: RealArray, class_count: int) -> RealArray:
        block = rows[:, :class_count, :class_count]
        symmetric = (block + block.mT) / 2
        shift = (-2 * np.linalg.eigvalsh(symmetric)[:, :1, None]).clip(0)
        return symmetric + shift * np.eye(class_count)


DEFAULT_DOMAINS: dict[str, Argument | str] = {
    "real": Reals(-10, 10),
    "positive": Reals(0.05, 1e6),
    "non-negative": Reals(1e-8, 1e4),
    "vector": Reals(-3, 3, per_class=True),
    "alpha": "alpha",
    "covariance": Covariances(),
}


def list_default_domains(distribution: Distribution) -> list[Argument | str]:
    return [DEFAULT_DOMAINS[constraint] for constraint in distribution.parameters.values()]
