"""Results on standard output. Messages and progress go to standard error, to allow piping."""

import json
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

lazy from rich import progress
lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.spinner import Spinner

FLAGS = {"ids": "id", "kind": "from", "all_rows": "all-rows"}
OPTIONS = (
    "label|unlabelled|columns|header|comments|quotes|skip|decimal|encoding|sheet|head|data|text"
    "|features"
)
KEYWORD = re.compile(rf"`({OPTIONS}|{'|'.join(FLAGS)})(?:=([^`]*))?`")


class Result(Protocol):
    def to_dict(self) -> Mapping[str, object]: ...


def print_result(result: Result, as_json: bool) -> None:
    print(json.dumps(result.to_dict(), indent=2, allow_nan=False) if as_json else result)


def _format_flag(keyword: re.Match[str]) -> str:
    """Convert an option in Python syntax, such as `header=False`, to its command-line flag."""
    name, value = FLAGS.get(keyword[1], keyword[1]), keyword[2]
    if value in (None, "True", "False"):
        return f"--{'no-' * (value == 'False')}{name}"
    return f"--{name} {shlex.quote(value.strip(chr(39)))}"


def print_note(message: object, kind: str = "note") -> None:
    text = " ".join(KEYWORD.sub(_format_flag, str(message)).split())
    print(f"evibald: {kind}: {text}", file=sys.stderr)


def split_commas(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


@contextmanager
def show_progress(
    task: str, *, has_total: bool = True, is_shown: bool = True
) -> Iterator[Callable[[float], None]]:
    """Yield a callback for the completed fraction, or a row count. Shown only on a terminal."""
    if not (is_shown and sys.stderr.isatty()):
        yield lambda completed: None
        return
    amount = "{task.percentage:3.0f}%" if has_total else "{task.completed:,} rows"
    columns = (task, progress.BarColumn(), amount, progress.TimeElapsedColumn())
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, redirect_stdout=False, transient=not has_total
    ) as bars:
        bar = bars.add_task(task, total=1 if has_total else None)
        yield lambda completed: bars.update(bar, completed=completed)
        bars.update(bar, completed=1)


@contextmanager
def report_stage(task: str) -> Iterator[Callable[[float], None]]:
    """A progress bar on a terminal, and one line at the start of the stage elsewhere."""
    if not sys.stderr.isatty():
        print_note(task, "stage")
    with show_progress(task) as advance:
        yield advance


@contextmanager
def show_spinner(task: str) -> Iterator[None]:
    """Show a spinner, on a terminal only, for work with no measurable progress."""
    if not sys.stderr.isatty():
        yield
        return
    spinner = Spinner("dots", task)
    with Live(spinner, console=Console(stderr=True), redirect_stdout=False, transient=True):
        yield
