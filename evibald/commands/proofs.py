"""`prove`: an error bound of the user's. `verify`: both papers' claims."""

import json
import tempfile
import textwrap
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from evibald.commands.check_options import parse_classes, parse_inputs
from evibald.commands.options import AsJson
from evibald.terminal import print_note, print_result, show_progress, show_spinner
from evibald.user_code import load_function_or_name
lazy from analysis.claims import experiments, ledger, slides
lazy from analysis.studies.collection import load_recorded_studies
lazy from analysis.studies.recorded import ORIGIN
lazy from approx import testing
lazy from evibald.logistic_studies import run_logistic_studies
lazy from paper_figures.pages.proof_page import write_proof_page


def prove(
    approximation: Annotated[
        str, Argument(help="A name in approx, such as taylor_bald, or file.py:function.")
    ],
    exact: Annotated[str, Argument(help="The exact quantity, named in the same way.")] = "bald",
    inputs: Annotated[
        str,
        Option(help="Their arguments: alpha, logits, labels, integers, or a range such as 0:100."),
    ] = "alpha",
    rtol: Annotated[float, Option(help="Allowed relative error.")] = 0.0,
    atol: Annotated[float, Option(help="Allowed absolute error.")] = 0.0,
    min_alpha: Annotated[float, Option(help="The smallest alpha.")] = 1.0,
    max_alpha: Annotated[float, Option(help="The largest alpha.")] = 1e6,
    classes: Annotated[str, Option(help="The values of K, as in 2,10.")] = "2",
    timeout: Annotated[float, Option(help="In seconds.")] = 60.0,
    as_json: AsJson = False,
    out: Annotated[
        Path | None, Option(help="A directory for a page of the proved, refuted and open boxes.")
    ] = None,
) -> None:
    """Prove that an approximation is within atol + rtol·|exact| at every point of a domain.

    Exits with 1 if the bound is refuted or undecided.
    """
    formulas = load_function_or_name(approximation), load_function_or_name(exact)
    with show_progress("Proving") as advance:
        proof = testing.prove_bound(
            *formulas,
            inputs=parse_inputs(inputs),
            classes=parse_classes(classes),
            rtol=rtol,
            atol=atol,
            alpha_range=(min_alpha, max_alpha),
            timeout=timeout,
            progress=advance,
        )
    print_result(proof, as_json)
    if out is not None:
        print_note(f"wrote {write_proof_page(out, proof)}")
    raise Exit(0 if proof else 1)


def verify(
    as_json: Annotated[bool, Option("--json", help="Print a list of objects.")] = False,
) -> None:
    """Judge both papers' claims, prove the range of T/I, and print the ledger.

    Exits with 1 only if a check itself raises an exception.
    """
    with tempfile.TemporaryDirectory() as directory, show_progress("Logistic studies") as advance:
        names, strategies = (slides.MATCHED, slides.MISMATCHED), ("information-gain", "random")
        logistic = run_logistic_studies(Path(directory), names, strategies, advance)
    with show_spinner("Judging the claims"):
        recorded = experiments.list_claims(load_recorded_studies(), ORIGIN)
        entries = ledger.verify([*ledger.CLAIMS, *recorded, *slides.list_study_claims(logistic)])
    if as_json:
        print(json.dumps([entry._asdict() for entry in entries], indent=2))
    else:
        wrap = partial(textwrap.fill, width=100, subsequent_indent=" " * 13)
        for claim, source, verdict, evidence in ledger.sort_failures_first(entries):
            print(wrap(f"{verdict:<13}{claim} ({source})"))
            print(wrap(evidence, initial_indent=" " * 13), end="\n\n")
        counts = Counter(entry.verdict for entry in entries)
        print(", ".join(f"{verdict}: {count}" for verdict, count in counts.items()))
    raise Exit(int(any(entry.is_broken for entry in entries)))
