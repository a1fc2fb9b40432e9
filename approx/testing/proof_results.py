"""What a proof found, for a person, for pytest and for JSON."""

import math
import reprlib
from dataclasses import asdict, dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from itertools import groupby
from typing import Any, Literal

from approx.proofs.branch_and_bound import State
from approx.proofs.prover import Partition
from approx.testing.reports import get_first_row, print_report, replace_non_finite, require_pass

type Status = Literal["proved", "refuted", "undecided"]
type Measure = Literal["relative", "absolute"]
MAX_SHOWN_VARIABLES = 6


@dataclass(frozen=True)
class BoundCounterexample:
    """A point at which Arb has certified that the bound is false.

    Attributes
    ----------
    inputs
        One row of each argument, by name.
    approximation, exact, error
        The true values, to the nearest float. NaN where a function has no value.
    """

    inputs: dict[str, Any]
    approximation: float
    exact: float
    error: float

    alpha = property(get_first_row)

    def __str__(self) -> str:
        location = ", ".join(f"{name} = {_format_row(x)}" for name, x in self.inputs.items())
        approximation, exact = (
            "undefined" if math.isnan(x) else f"{x:.10g}" for x in (self.approximation, self.exact)
        )
        return f"At {location}, the approximation is {approximation} and the exact value {exact}."


@dataclass(frozen=True, repr=False)
class Proof:
    """The outcome of `prove_bound`. It is true only if the bound is proved.

    Attributes
    ----------
    statement
        The bound and its domain, in words.
    status
        `proved`, `refuted` or `undecided`.
    measure, error_bounds
        The largest `relative` or `absolute` error over the domain lies between this pair.
    counterexample
        Set if it is refuted.
    partitions
        For each K, the boxes and their states.
    """

    statement: str
    status: Status
    measure: Measure
    error_bounds: tuple[float, float]
    counterexample: BoundCounterexample | None
    notes: tuple[str, ...]
    partitions: tuple[Partition, ...] = field(compare=False)

    @property
    def proved_share(self) -> float:
        """Of the domain, in the coordinates of the boxes. With several K it is their mean."""
        mean = math.fsum(x.proved_share for x in self.partitions) / len(self.partitions)
        return 1.0 if self.status == "proved" else min(mean, math.nextafter(1, 0))

    @property
    def box_count(self) -> int:
        """The number of boxes, summed over the class counts."""
        return sum(x.boxes.size for x in self.partitions)

    @property
    def open_regions(self) -> list[dict[str, tuple[float, float]]]:
        """For each K that has undecided boxes, the range of each variable over them."""
        regions = []
        for partition in self.partitions:
            low, high, *_ = partition.boxes.take(partition.boxes.states < State.PROVED)
            if len(low):
                low, high, columns = low.min(0), high.max(0), partition.sorted_columns
                if columns:
                    # Any permutation of an open point is open.
                    groups = partition.domain.split_arguments
                    for ends, extremum in ((groups(low), min), (groups(high), max)):
                        for row in ends:
                            row[...] = extremum(row.flat)
                ranges = zip(low.tolist(), high.tolist(), strict=True)
                regions.append(dict(zip(partition.domain.names, ranges, strict=True)))
        return regions

    @property
    def findings(self) -> list[str]:
        """The sentences of the report."""
        low, high = map(
            _round_to_text, self.error_bounds, (ROUND_FLOOR, ROUND_CEILING), strict=True
        )
        size = (
            f"at least {low}" if math.isinf(self.error_bounds[1]) else f"between {low} and {high}"
        )
        lines = [
            f"{self.status.capitalize()}: {self.statement}.",
            f"The largest {self.measure} error is {size}.",
        ]
        if self.counterexample:
            lines.append(str(self.counterexample))
        if self.status != "proved":
            percentage = _round_to_text(100 * self.proved_share, ROUND_FLOOR)
            lines.append(f"It is proved on {percentage}% of the domain.")
        if self.status == "undecided":
            lines += [f"The rest lies within {_format_region(x)}." for x in self.open_regions]
        return [*lines, *self.notes]

    require, _repr_pretty_ = require_pass, print_report

    def to_dict(self) -> dict[str, Any]:
        """Ready for strict JSON, in which a number that is not finite is null."""
        return replace_non_finite(
            {
                "statement": self.statement,
                "status": self.status,
                "measure": self.measure,
                "error_bounds": list(self.error_bounds),
                "counterexample": self.counterexample and asdict(self.counterexample),
                "proved_share": self.proved_share,
                "open_regions": [
                    {name: list(x) for name, x in region.items()} for region in self.open_regions
                ],
                "box_count": self.box_count,
                "notes": list(self.notes),
            }
        )

    def __bool__(self) -> bool:
        return self.status == "proved"

    def __str__(self) -> str:
        return "\n".join(self.findings)

    def __repr__(self) -> str:
        return f"<{self.findings[0][:-1]}>"


def _round_to_text(value: float, rounding: str) -> str:
    """Four digits, rounded in the direction that keeps the sentence true."""
    return f"{float(Context(4, rounding).create_decimal(repr(value))):g}"


def _format_row(row: object) -> str:
    """A long row with few distinct values is written as Python that repeats them."""
    if not isinstance(row, list) or len(row) <= MAX_SHOWN_VARIABLES:
        return repr(row)
    runs = [f"[{value!r}] * {len(list(run))}" for value, run in groupby(row)]
    return " + ".join(runs) if len(runs) <= MAX_SHOWN_VARIABLES else reprlib.repr(row)


def _format_region(region: dict[str, tuple[float, float]]) -> str:
    ranges = [f"{name} in [{low!r}, {high!r}]" for name, (low, high) in region.items()]
    return ", ".join(ranges[:MAX_SHOWN_VARIABLES]) + ", …" * (len(ranges) > MAX_SHOWN_VARIABLES)
