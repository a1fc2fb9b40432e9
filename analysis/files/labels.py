"""Label parsing: which labels are missing, and which denote the same class."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis.files.reading import cells
from analysis.files.reading.table import raise_ambiguity

UNLABELLED = -1
MAX_LEVELS, MIN_CONTINUOUS_VALUES = 20, 8
MAYBE_UNLABELLED = re.compile(r"-1|-100|-99+|-+|unlabell?ed|unknown|none|todo|tbd", re.I)
LIST, LIST_ITEM = re.compile(r"\[.*\]", re.S), re.compile(r"""(["'])(.*?)\1|([^\s,"'\[\]]+)""")
INVISIBLE = "\u00ad\u200b\u200e\u200f\u2060\ufeff"
"""Characters common in pasted text: soft hyphen, zero-width spaces and direction marks."""
INTEGRAL_FLOAT = re.compile(r"(-?\d+)[.,]0+")


class Classes(NamedTuple):
    codes: NDArray[np.int64]
    """Each row's position in `names`, or `UNLABELLED`."""
    names: NDArray[np.float64 | np.str_]

    def format_names(self) -> list[str]:
        return [_normalize_label(str(name)) for name in self.names]


def find_classes(labels: Iterable[object], unlabelled: Iterable[object] | None = None) -> Classes:
    """Encode labels as classes. None, NaN, blank text and `unlabelled` are missing.

    By default, `unlabelled` is a marker such as `NA`, if no label is missing in another way.

    >>> find_classes(["dog", None, " cat", "", "dog"])
    Classes(codes=array([ 1, -1,  0, -1,  1]), names=array(['cat', 'dog'], dtype='<U3'))
    """
    rows, texts = pd.factorize(_cast_to_text(labels))
    distinct = np.array([_normalize_label(text) for text in texts], object)
    if unlabelled is not None:
        markers = {"", *(_normalize_label(str(marker)) for marker in unlabelled)}
    elif len(markers := set(distinct) & set(cells.MISSING)) > 1:
        ambiguous, *others = sorted(markers, reverse=True)
        named = ",".join(sorted(markers - {""}))
        options = {"a class": f"`unlabelled={others[0]!r}`", "no label": f"`unlabelled={named!r}`"}
        raise_ambiguity(f"the label {ambiguous!r}", options)
    is_class = np.array([text not in markers for text in distinct], bool)
    _require_single_labels(set(distinct[is_class]))
    names, positions = np.unique(_parse_class_names(list(distinct[is_class])), return_inverse=True)
    codes = np.full(len(distinct), UNLABELLED)
    codes[is_class] = positions
    return Classes(codes[rows], names)


def require_no_pool_marker(classes: Classes) -> None:
    """Raise if no label is missing and one, such as -1, may mark the pool."""
    if not (classes.codes == UNLABELLED).any():
        for marker in filter(MAYBE_UNLABELLED.fullmatch, classes.format_names()):
            raise_ambiguity(
                f"the label {marker}",
                {"no label": f"`unlabelled={marker!r}`", "a class": "`unlabelled=''`"},
            )


def require_discrete(classes: Classes) -> None:
    """Reject numeric labels that are measurements, and not classes."""
    if classes.names.dtype.kind != "f":
        return
    values, label_count = classes.names.astype(float), int((classes.codes != UNLABELLED).sum())
    has_many, is_mostly_distinct = len(values) > MAX_LEVELS, 2 * len(values) >= label_count
    # A few labels of many integer classes, or of half-step ratings, are also mostly distinct.
    has_pool, has_fine_steps = label_count < len(classes.codes), (2 * values % 1).any()
    if (has_many and ((values % 1).any() or (is_mostly_distinct and not has_pool))) or (
        has_fine_steps and is_mostly_distinct and len(values) >= MIN_CONTINUOUS_VALUES
    ):
        raise ValueError(
            f"the {label_count:,} labels have {len(values):,} distinct values from {values[0]:g} "
            f"to {values[-1]:g}, so they are continuous; bin them, or name the classes with text"
        )


def _cast_to_text(labels: Iterable[object]) -> pd.Series[str]:
    items = labels.tolist() if hasattr(labels, "tolist") else labels
    values = np.array(items if hasattr(items, "__array__") else list(items), object)
    if values.size != len(values):
        raise ValueError(f"the labels must be one column; got shape {values.shape}")
    return pd.Series(values.ravel(), dtype=object).astype("string").fillna("")


def _normalize_label(text: str) -> str:
    stripped = unicodedata.normalize("NFC", text.strip().strip(INVISIBLE).strip())
    if LIST.fullmatch(stripped):
        items = [quoted or word for _, quoted, word in LIST_ITEM.findall(stripped)]
        if len(items) > 1:
            raise ValueError(f"{stripped[:40]} is several labels, and a row can have one; keep one")
        return _normalize_label("".join(items))
    return match[1] if (match := INTEGRAL_FLOAT.fullmatch(stripped)) else stripped


def _require_single_labels(names: set[str]) -> None:
    for name in sorted(names):
        parts = {part.strip() for part in re.split("[,;|]", name)}
        if len(parts) > 1 and parts <= names and not cells.NUMBER.fullmatch(name):
            raise ValueError(f"{name!r} is several labels, and a row can have one; keep one")


def _parse_class_names(texts: list[str]) -> list[float] | list[str]:
    """Parse `texts` as numbers if all are numeric, so that 2 precedes 10 and 01 is 1."""
    if all(map(cells.NUMBER.fullmatch, texts)):
        numbers = {text: float(text.replace(",", ".")) for text in texts}
        # Longer identifiers can round to one float.
        if len(set(numbers.values())) == len(numbers) or max(map(abs, numbers.values())) < 2**53:
            # 1.1 and 1.10 may be two sections of a list, or one rating.
            fractions = {text: number for text, number in numbers.items() if number % 1}
            _require_distinct(fractions, "are the same number")
            return [numbers[text] for text in texts]
    normalized = {text: normalize_spelling(text) for text in texts}
    _require_distinct(normalized, "differ only in case or spacing, or by a final stop")
    return texts


def normalize_spelling(text: str) -> str:
    letters = unicodedata.normalize("NFKC", text).casefold()
    return "".join(c for c in letters if not c.isspace() and c not in INVISIBLE).rstrip(".,;")


def _require_distinct(keys: Mapping[str, Hashable], reason: str) -> None:
    spellings: dict[Hashable, str] = {}
    for label in sorted(keys):
        if (other := spellings.setdefault(keys[label], label)) != label:
            raise ValueError(
                f"the labels {other!r} and {label!r} {reason}; make them equal or clearly distinct"
            )
