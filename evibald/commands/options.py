"""The options that several commands share."""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from evibald.terminal import split_commas
from evibald.user_code import load_function_or_name
lazy from analysis.files.reading import ReadOptions
lazy from analysis.remainder.pairs import Pair

LIST_SETTINGS = ("hidden", "strategies")
MAX_SKIPPED = 10**6
type Reading = ReadOptions
"""Evaluated lazily, so that inspecting a command's signature does not import the reader."""


def _make_list_option(flag: str, metavar: str, text: str) -> object:
    return Annotated[list[str] | None, Option(flag, metavar=metavar, help=text)]


def _make_flag_option(name: str, text: str) -> object:
    return Annotated[bool | None, Option(f"--{name}/--no-{name}", help=text)]


def _make_text_option(metavar: str, text: str) -> object:
    return Annotated[str | None, Option(metavar=metavar, help=text)]


READING_OPTIONS = {
    "ids": _make_list_option(
        "--id", "COLUMNS", "Columns that name the rows, by name or position from 1."
    ),
    "columns": _make_list_option(
        "--columns", "COLUMNS", "The classes or features, as a,b,c or 2-11; or an array's name."
    ),
    "header": _make_flag_option("header", "Whether the first row is names."),
    "comments": _make_flag_option("comments", "Whether # begins a comment line."),
    "quotes": _make_flag_option("quotes", "Whether quotation marks enclose cells."),
    "skip": _make_list_option("--skip", "LINES", "Lines that are not samples, as 1,8-9."),
    "all_rows": Annotated[bool | None, Option("--all-rows", help="No row is a total or a mean.")],
    "decimal": _make_text_option("MARK", "The decimal mark: . or ,"),
    "encoding": _make_text_option("NAME", "The encoding of a text file, if not UTF-8."),
    "sheet": _make_text_option("NAME", "The sheet of a workbook."),
}
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Approximation = Annotated[
    str, Option(help="A name in approx, such as logistic.bald, or file.py:function.")
]
Exact = Annotated[str, Option(help="The exact quantity, named in the same way.")]
Order = Annotated[int, Option(help="The last order that the Taylor score keeps.")]
OutTable = Annotated[
    Path | None, Option(help="The file to write: .csv, .tsv, .csv.gz, .xlsx or .parquet.")
]
Unlabelled = Annotated[
    list[str] | None,
    Option(metavar="MARKS", help="Markers of a missing label besides an empty cell, such as -1."),
]
Model = Annotated[
    str | None,
    Option(
        metavar="FILE.py:FUNCTION",
        help="Your model: function(sample_shape, classes) gives a module.",
    ),
]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N; auto takes CUDA when it is present.")]
Text = Annotated[
    str | None, Option(metavar="COLUMN", help="A table's text, whose features are then the inputs.")
]
Features = Annotated[
    str | None,
    Option(
        metavar="MODEL", help="The pretrained model for images or text: a hub name or a directory."
    ),
]
Source = Annotated[
    str,
    Argument(
        metavar="SOURCE",
        help="A directory of images; a table, as score reads it; - for standard input.",
    ),
]
Label = Annotated[
    str | None, Option(metavar="COLUMN", help="The column of labels, by name or position from 1.")
]
Labels = Annotated[
    list[Path] | None,
    Option(
        metavar="FILE",
        help="Labels, such as a filled-in batch, joined by --id or an image's path. Repeatable.",
    ),
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Any setting of a protocol, as in kl_weight=0.1."),
]


def add_reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's parameter `reading` by the options of `READING_OPTIONS`."""

    @functools.wraps(command)
    def run_with_options(**values: object) -> None:
        reading = _parse_read_options({name: values.pop(name) for name in READING_OPTIONS})
        command(reading=reading, **values)

    declared = [p for p in inspect.signature(command).parameters.values() if p.name != "reading"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in READING_OPTIONS.items()
    ]
    run_with_options.__signature__ = inspect.Signature([*declared, *added])  # type: ignore[attr-defined]
    run_with_options.__annotations__ = {p.name: p.annotation for p in (*declared, *added)}
    return run_with_options


def _parse_read_options(values: dict[str, Any]) -> ReadOptions:
    for name in ("ids", "columns", "skip"):
        values[name] = split_commas(",".join(values[name] or ()))
    spans = [re.fullmatch(r"(\d+)(?:-(\d+))?", item) for item in values["skip"]]
    lines = [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span]
    if len(lines) < len(spans) or sum(map(len, lines)) > MAX_SKIPPED:
        got = ",".join(values["skip"])
        raise ValueError(f"--skip takes up to {MAX_SKIPPED:,} lines, as in 1,8-9; got {got}")
    values["skip"] = [line for span in lines for line in span]
    return ReadOptions(**{name: value for name, value in values.items() if value is not None})


def join_markers(unlabelled: list[str] | None) -> str | None:
    """Merge repeated `--unlabelled` options. None selects the default markers."""
    return ",".join(unlabelled) if unlabelled else None


def parse_settings(assignments: list[str] | None, **flags: object) -> dict[str, Any]:
    """Merge `flags` with `--set` assignments. Strings need no quotes, nor lists brackets."""
    settings = {name: value for name, value in flags.items() if value is not None}
    for assignment in assignments or ():
        name, equals, text = (part.strip() for part in assignment.partition("="))
        name = name.replace("-", "_")
        if not equals or name in settings:
            raise ValueError(f"--set {assignment} must give one setting once, as in kl_weight=0.1")
        values = [_parse_value(item) for item in split_commas(text.strip("[]()"))]
        settings[name] = values[0] if len(values) == 1 and name not in LIST_SETTINGS else values
    return settings


def _parse_value(text: str) -> object:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except ValueError, SyntaxError:
        return text


def load_pair(approximation: str, exact: str, order: int) -> Pair:
    """Resolve the options `Approximation`, `Exact` and `Order`."""
    formulas = load_function_or_name(approximation), load_function_or_name(exact)
    return Pair.from_formulas(*formulas, order)
