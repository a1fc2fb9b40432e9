"""The `reproduce` pipeline: a study, its models' outputs, the ledger and the report.

Worker processes run the short studies while this process does all that needs none of them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from al_experiments import PROTOCOLS, Dataset, Protocol, load_data, pool_alpha, run_study
from al_experiments.runtime.hardware import choose_device
from al_experiments.runtime.processes import count_physical_cores, start_in_processes
from analysis import labelled_rows
from analysis.claims import experiments, ledger, slides
from analysis.files.output import require_replaceable
from analysis.studies import collection, recorded
from approx.backends.validation import Floats
from approx.testing import check_rounding
from evibald.logistic_studies import (
    DATA_SETS,
    load_logistic_studies,
    load_planar_run,
    run_logistic_study,
)
from evibald.terminal import report_stage
from paper_figures.pages.page import PAGE
from paper_figures.pages.report import render_static_parts, write_report

HEADS = ("softplus+1", "exp", "softplus")


def dirichlet_entropy(alpha: torch.Tensor) -> torch.Tensor:
    return torch.distributions.Dirichlet(alpha).entropy()


def reproduce_paper(directory: Path, data: str, device: str) -> Path:
    # Fail before the studies run if the page cannot be written, or the device is missing.
    require_replaceable(directory, {PAGE: b""})
    choose_device(device, remote=False)
    protocol, dataset = PROTOCOLS["digits" if data == "digits" else "paper"], load_data(data)
    study_directory, logistic_directory = (directory.absolute() / x for x in ("study", "logistic"))
    run_main_study = partial(run_study, dataset, protocol, out=study_directory, device=device)
    # The longest calls start first, so that the workers end together.
    calls: list[Callable[[], object]] = [
        partial(run_logistic_study, logistic_directory, name, PROTOCOLS["logistic"])
        for name in reversed(DATA_SETS)
    ]
    if data == "digits":
        calls.insert(0, partial(run_main_study, workers=1))
    else:
        with report_stage("Active learning") as advance:
            run_main_study(progress=advance)

    with start_in_processes(calls, min(count_physical_cores(), len(calls))) as results:
        # Idle BLAS threads spin, which would take time from the workers.
        with report_stage("Claims, figures") as advance, threadpool_limits(1):
            record = collection.load_recorded_studies()
            entries = ledger.verify(
                [*ledger.CLAIMS, *experiments.list_claims(record, recorded.ORIGIN)]
            )
            advance(1 / 3)
            static = render_static_parts(record, check_rounding(dirichlet_entropy, torch.float32))
        with report_stage("Studies") as advance:
            for completed_count, _ in enumerate(results, 1):
                advance(completed_count / len(calls))

    study = collection.load_study(study_directory)
    with report_stage("Models' outputs") as advance:
        middle_round = int(study.results["round"].max()) // 2
        pools = _predict_pools(dataset, protocol, study_directory, middle_round, advance)

    with report_stage("Report"):
        logistic = load_logistic_studies(logistic_directory, DATA_SETS)
        planes = {name: load_planar_run(logistic_directory, name) for name in DATA_SETS[:2]}
        claims = [*slides.list_study_claims(logistic)]
        if data != "digits":
            origin = f"This run, on {dataset.name}"
            claims += experiments.list_accuracy_claims({collection.MAIN: study}, origin)
        entries += ledger.verify(claims)
        return write_report(directory, study, pools, entries, record, logistic, planes, static)


def _predict_pools(
    dataset: Dataset,
    protocol: Protocol,
    study_directory: Path,
    round_index: int,
    progress: Callable[[float], None],
) -> dict[str, Floats]:
    """Return the pool's α under each head, given the labels of one Evi-BALD run at that round."""
    labelled, pools = labelled_rows(study_directory, "evi-bald", 0, round_index), {}
    for head in HEADS:
        pools[head] = pool_alpha(dataset, replace(protocol, head=head), labelled, 0, round_index)
        progress(len(pools) / len(HEADS))
    return pools
