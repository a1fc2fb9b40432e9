"""Numeric encoding of a table's categories and missing values."""

import numpy as np
from numpy.typing import NDArray
lazy from sklearn.impute import SimpleImputer
lazy from sklearn.preprocessing import OneHotEncoder

from analysis.files.labelled_table import LabelledTable

MAX_CATEGORIES = 32
"""The limit per column. Rarer categories share one indicator."""


def encode_features(
    table: LabelledTable, fit_rows: NDArray[np.bool_] | slice = slice(None)
) -> NDArray[np.floating]:
    """Impute medians, and append indicator columns for missing values and categories."""
    numbers, categories = table.numbers, table.categories
    has_missing = np.isnan(numbers.min(axis=0))
    if not (has_missing.any() or categories.size):
        return numbers
    parts = [numbers]
    if has_missing.any():
        incomplete = numbers[:, has_missing]
        imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
        filled = imputer.fit(incomplete[fit_rows]).transform(incomplete)
        filled, indicators = np.hsplit(filled, [has_missing.sum()])
        parts.append(indicators)
    if categories.size:
        encoder = OneHotEncoder(
            sparse_output=False,
            dtype=np.float32,
            handle_unknown="infrequent_if_exist",
            max_categories=MAX_CATEGORIES,
        )
        parts.append(encoder.fit(categories[fit_rows]).transform(categories))
    encoded = np.hstack(parts)
    if has_missing.any():
        encoded[:, np.flatnonzero(has_missing)] = filled
    return encoded
