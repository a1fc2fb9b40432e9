"""Figures as printed in Li and Shi, *Evi-BALD*, section 5."""

import pandas as pd

FIRST_LABELS, FINAL_LABELS, ROUNDS, QUERY_SIZE = 10, 1290, 20, 32
METHODS = (
    "evi-bald", "entropy", "margin", "random", "dropout-bald", "ensemble-bald", "ensemble-varr",
)  # fmt: skip

TABLE_1 = pd.DataFrame.from_dict(
    {
        "ensemble-bald": (760.92, 419.05, 45.52, 293.74, 38.05),
        "ensemble-varr": (1016.08, 427.00, 47.70, 537.69, 50.80),
        "dropout-bald": (382.73, 74.93, 39.72, 265.89, 19.14),
        "evi-bald": (348.83, 82.79, 44.23, 221.54, 17.44),
    },
    orient="index",
    columns=["total", "train", "eval", "query", "per_round"],
)
"""Seconds."""
