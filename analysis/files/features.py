"""Which columns of a labelled table are features, and the values of those that are text."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from analysis.files.labels import normalize_spelling
from analysis.files.reading import cells
from analysis.files.reading.columns import ID_NAME, Column, to_snake_case
from approx.backends.containers import Reals

MAX_DISTINCT_FRACTION = 0.8
"""A text column with a larger fraction of distinct cells is free text, and not a category."""
MIN_COUNTER_ROWS, MIN_EXPECTED_COLLISIONS = 6, 10
MIN_POOL_ROWS, MIN_LABELLED_ROWS, DOMINANT_FRACTION, SAMPLE_ROW_COUNT = 10, 5, 0.9, 1000
MIN_DISTINCT_NUMBERS, MAX_DISTINCT_WORDS, MAX_CODE_LENGTH = 5, 3, 2


def has_distinct_integers(values: Reals) -> bool:
    """Whether the values are distinct integers, as in a row counter. A few may be missing."""
    present = values[np.isfinite(values)]
    is_complete = len(present) >= max(MIN_COUNTER_ROWS, DOMINANT_FRACTION * len(values))
    return is_complete and not (present % 1).any() and len(np.unique(present)) == len(present)


def is_row_counter(values: Reals) -> bool:
    """Whether distinct integers, in any order, are evenly spaced or too dense to be measured."""
    steps = np.diff(np.sort(values[np.isfinite(values)]))
    # Independent draws from a range of this size would have this many equal pairs.
    expected_collisions = len(steps) ** 2 / (2 * steps.sum() / steps.min())
    return bool((steps == steps[0]).all() or expected_collisions >= MIN_EXPECTED_COLLISIONS)


def is_monotonic(values: Reals) -> bool:
    return len(set(np.sign(np.diff(values[np.isfinite(values)])))) == 1


def is_annotation(
    values: NDArray[Any], pool_rows: NDArray[np.intp], labelled_rows: NDArray[np.intp]
) -> bool:
    """Whether a column is filled on labelled rows, and empty or a default value in the pool."""
    if not (len(pool_rows) and len(labelled_rows)):
        return False
    pool, labelled = (
        values[rows[:: len(rows) // SAMPLE_ROW_COUNT + 1]] for rows in (pool_rows, labelled_rows)
    )
    if _is_missing(pool).all() and _is_missing(values[pool_rows]).all():
        return not _is_missing(values[labelled_rows]).all()
    codes = pd.factorize(np.concatenate([pool, labelled]), use_na_sentinel=False)[0]
    is_default = codes == np.bincount(codes[: len(pool)]).argmax()
    pool_fraction, labelled_fraction = (
        is_default[: len(pool)].mean(),
        is_default[len(pool) :].mean(),
    )
    min_pool_fraction = DOMINANT_FRACTION if len(labelled) >= MIN_LABELLED_ROWS else 1
    return bool(
        len(pool) >= MIN_POOL_ROWS
        and pool_fraction >= min_pool_fraction
        and 1 - labelled_fraction >= DOMINANT_FRACTION
    )


def has_numeric_values(texts: pa.Array) -> bool:
    """Whether a column is numeric, although most of its first cells are empty or one word."""
    distinct = [text for text in pc.unique(texts).to_pylist() if text not in cells.MISSING_NUMBER]
    words = (text for text in distinct if not cells.NUMBER.fullmatch(text))
    word_count = len(list(itertools.islice(words, MAX_DISTINCT_WORDS + 1)))
    min_count = word_count + MIN_DISTINCT_NUMBERS if word_count else 1
    return word_count <= MAX_DISTINCT_WORDS and len(distinct) >= min_count


def is_category(column: Column, texts: pa.Array) -> bool:
    present = texts.filter(pc.invert(pc.is_in(texts, pa.array(cells.MISSING))))
    is_repetitive = 0 < len(pc.unique(present)) <= MAX_DISTINCT_FRACTION * len(present)
    return is_repetitive and not ID_NAME.fullmatch(to_snake_case(column.name))


def normalize_categories(column: Column, texts: pa.Array, is_selected: bool) -> pa.Array:
    """The categories with their case and spacing normalised.

    Case may distinguish short codes, such as the genotypes `Aa` and `AA`. They are kept apart in
    a column that `is_selected` by the user, and are otherwise an error.
    """
    encoded = texts.dictionary_encode()
    normalized, spellings = [], dict[str, str]()
    for text in encoded.dictionary.to_pylist():
        key = normalize_spelling(text)
        if (other := spellings.setdefault(key, text)) != text and len(key) <= MAX_CODE_LENGTH:
            if not is_selected:
                raise ValueError(
                    f"{other!r} and {text!r} in {column} could be one category (spell them alike) "
                    "or two (list the features in `columns`)"
                )
            key = f"{key} {text}"
        normalized.append(key)
    return pa.array(normalized, pa.string()).take(encoded.indices)


def _is_missing(values: NDArray[Any]) -> NDArray[np.bool_]:
    if values.dtype == object:
        return pd.Series(values).isin(set(map(normalize_spelling, cells.MISSING))).to_numpy()
    return np.isnan(values)
