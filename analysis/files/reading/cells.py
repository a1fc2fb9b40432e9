"""Cell classification, and conversion of columns to numbers or text."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

type Values = NDArray[np.floating]
MISSING = ("", "NA", "N/A", "n/a", "na", "<NA>", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "?")
MISSING_NUMBER = (*MISSING, "-", "--", "–", "—", ".", "None", "none")
"""The additional cells count as missing only in numeric columns."""
NUMBER = re.compile(r"(?i)\s*[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf|infinity)\s*", re.A)
# A spreadsheet error, or digits with a typo or a unit. These are never column names.
MALFORMED_NUMBER = re.compile(
    r"(?i)#[a-z/0]+[!?]|[^\w#(]{0,2}(\d[\d.,'’\s]*|[\doli]*[.,]\d+|\d+[.,][\doli]+)"
    r"([a-z]|\s?[^\w\s]{1,2}|e[-+]|d[-+]\d+)?"
)
# As Python, JSON, NumPy and torch print one: [1, 2], [1. 2.], tensor([1., 2.], device='cuda:0').
FIRST_VALUE = r"(np\.\w+\()?(-?\d[\d.e)+-]*|nan\)?|None)"
VECTOR = re.compile(rf"(?s)\s*(array|tensor)?[\[({{]+\s*{FIRST_VALUE}[\s,].*[\])}}]\s*")
VECTOR_BRACKETS = r"^\s*(array|tensor)?[\[({\s]+|[\])}\s]+(,\s*\w+=.*)?$|np\.\w+\(|\)"


class BadCellError(ValueError):
    """A parse error. Its arguments are the cell's row index and a description."""


def is_missing(cell: str) -> bool:
    return cell.strip() in MISSING


def is_well_formed(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or VECTOR.fullmatch(cell))


def is_numeric(cell: str) -> bool:
    """Return whether `cell` is a number or a vector, possibly malformed."""
    return is_well_formed(cell) or bool(len(cell) < 40 and MALFORMED_NUMBER.fullmatch(cell.strip()))


def is_word(cell: str) -> bool:
    return not (is_missing(cell) or is_numeric(cell))


def parse_number(cell: str) -> float:
    return float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else np.nan


def parse_canonical_numbers(texts: pa.StringArray) -> Values:
    """Return NaN for each cell that is not a number as programs write one, such as -1.5e-3."""
    is_canonical = pc.match_substring_regex(texts, r"^-?\d+(\.\d+)?([eE][-+]?\d\d?)?$")
    return pc.if_else(is_canonical, texts, "nan").cast(pa.float64()).to_numpy(zero_copy_only=False)


def cast_to_text(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray) or pa.types.is_nested(array.type):
        array = pa.array(["" if value is None else str(value) for value in array.to_pylist()])
    texts = array if array.type == pa.string() else array.cast(pa.string())
    return texts.fill_null("") if texts.null_count else texts


def cast_to_numbers(array: pa.Array, decimal: str = ".") -> Values:
    """Convert `array` to floats, with NaN for missing values."""
    if pa.types.is_floating(array.type) or pa.types.is_integer(array.type):
        dtype = pa.float32() if array.type == pa.float32() else pa.float64()
        return array.cast(dtype, safe=False).to_numpy(zero_copy_only=False)
    trimmed = pc.utf8_trim_whitespace(cast_to_text(array))
    texts = pc.if_else(pc.is_in(trimmed, pa.array(MISSING_NUMBER)), "nan", trimmed)
    if decimal == ",":
        texts = pc.replace_substring(pc.replace_substring(texts, ".", ";"), ",", ".")
    try:
        return texts.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        is_valid = pc.match_substring_regex(texts, f"^({NUMBER.pattern.replace(',', '')}|nan)$")
    cell = trimmed[row := pc.index(is_valid, False).as_py()].as_py()
    if cell == "...":
        raise BadCellError(row, "the vector was cut short with ... when printed; save it as a list")
    if NUMBER.fullmatch(cell):
        raise BadCellError(row, f"{cell!r} lacks the decimal mark {decimal!r}; see `decimal`")
    raise BadCellError(row, f"{cell[:40]!r} is not a number; correct it, or see `ids` and `skip`")


def cast_to_lists(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray) or pa.types.is_nested(array.type):
        return getattr(array, "storage", array)
    unbracketed = pc.replace_substring_regex(cast_to_text(array), VECTOR_BRACKETS, "")
    return pc.ascii_split_whitespace(pc.replace_substring(unbracketed, ",", " "))


def cast_to_vectors(array: pa.Array, length: int) -> Values:
    lengths = pc.list_value_length(lists := cast_to_lists(array)).fill_null(0)
    if (row := pc.index(pc.equal(lengths, length), False).as_py()) >= 0:
        raise BadCellError(row, f"the vector does not have {length} values, as the first one has")
    try:
        return cast_to_numbers(lists.flatten()).reshape(len(array), length)
    except BadCellError as error:
        raise BadCellError(error.args[0] // length, error.args[1]) from None
