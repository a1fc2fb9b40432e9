"""Scoring and auditing a user's file, a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import approx
from analysis.files.reading import Block, Reader, ReadOptions, open_table
from approx.backends.containers import Reals
from approx.draws.arranging import SUM_TOLERANCE
lazy from analysis.remainder.auditing import Audit, audit_scores
lazy from analysis.remainder.pairs import Pair, concatenate_comparisons

KINDS = ("alpha", "evidence", "logits")
MAX_AUDIT_ROWS = 50_000_000


@dataclass(frozen=True)
class Source:
    """A file, how to read it, and whether it holds α, evidence (α − 1) or a head's logits.

    `note` is told what was read.
    """

    path: str | Path
    options: ReadOptions = field(default_factory=ReadOptions)
    kind: str = "alpha"
    head: str | None = None
    note: Callable[[str], None] = lambda message: None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"unknown `kind` {self.kind!r}; choose from {', '.join(KINDS)}")
        if self.kind == "logits" and self.head not in approx.HEADS:
            raise ValueError(
                f"`kind='logits'` needs a `head`; got {self.head!r}; choose from "
                f"{', '.join(approx.HEADS)}"
            )
        if self.kind != "logits" and self.head is not None:
            raise ValueError(
                f"`head` applies only with `kind='logits'`; got {self.head!r} with {self.kind!r}"
            )


class ScoredBlock(NamedTuple):
    block: Block
    scores: approx.Decomposition[Reals]

    def table(self) -> pa.Table:
        """The ids, then the five scores."""
        ids = self.block.texts
        return pa.table([*ids.columns, *self.scores], [*ids.column_names, *self.scores._fields])


def score_file(source: Source) -> Iterator[ScoredBlock]:
    """Score in float64. Errors name the location in the file."""
    return starmap(ScoredBlock, _score_blocks(source, approx.decompose))


def _score_blocks[Scores](
    source: Source, score: Callable[[NDArray[np.float64]], Scores]
) -> Iterator[tuple[Block, Scores]]:
    sums_to_one = True
    with open_table(source.path, source.options) as table:
        for block in (reader := Reader(table, source.options)):
            values = block.values.astype(np.float64, copy=False)
            try:
                scores = score(_convert_to_alpha(values, source))
            except approx.InvalidAlphaError as error:
                raise ValueError(_format_error(error, reader, block, source)) from error
            with np.errstate(over="ignore", invalid="ignore"):
                sums_to_one = sums_to_one and bool((abs(values.sum(1) - 1) <= SUM_TOLERANCE).all())
            yield block, scores
    source.note(reader.format_summary())
    if sums_to_one:
        source.note(
            "every row sums to 1, so these are probably probabilities, which say nothing of "
            "alpha_0; pass the model's alpha, evidence or logits"
        )


def audit_file(
    source: Source,
    pair: Pair,
    batch_size: int,
    seed: int = 0,
    progress: Callable[[int], None] = lambda rows: None,
) -> Audit:
    """Keep two scores and the ids of each row, and never the α."""
    parts, ids, rows = [], [], 0
    for block, comparison in _score_blocks(source, pair.compare):
        parts.append(comparison)
        ids.append(block.texts)
        progress(rows := rows + len(block.values))
        if rows > MAX_AUDIT_ROWS:
            raise ValueError(
                f"an audit takes at most {MAX_AUDIT_ROWS:,} rows; got {rows:,} or more. "
                "Split the file"
            )
    id_table = pa.concat_tables(ids).to_pandas() if block.texts.num_columns else None
    combined = concatenate_comparisons(parts)
    parts.clear()
    return audit_scores(
        combined, pair.labels, block.values.shape[1], batch_size, seed=seed, ids=id_table
    )


def _convert_to_alpha(values: NDArray[np.float64], source: Source) -> NDArray[np.float64]:
    if source.head is not None:
        return approx.to_alpha(values, source.head)
    if source.kind == "evidence":
        # Negative evidence stays negative, and so is refused.
        return np.where(values < 0, values, values + 1)
    return values


def _format_error(
    error: approx.InvalidAlphaError, reader: Reader, block: Block, source: Source
) -> str:
    assert isinstance(error.row, int)
    location = reader.locate(block.row_numbers[error.row], error.column)
    if error.column is None:
        return f"{location}: {error.problem}"
    value = block.values[error.row, error.column]
    if np.isnan(value):
        return f"{location} is empty, or NaN"
    if source.kind == "logits":
        return f"{location}: the logit {value} gives no finite alpha with the head {source.head}"
    hint = " (for logits, pass `kind='logits'` and a `head`)" if value < 0 else ""
    return f"{location}: {source.kind} is {value}; it must be finite and non-negative{hint}"
