"""`study`, `reproduce` and `figures`: running and drawing active-learning experiments."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from evibald.commands import options
from evibald.terminal import print_note, show_progress, split_commas
from evibald.user_code import load_function
lazy from al_experiments import load_data, load_protocol, run_study
lazy from al_experiments.learners.interface import CustomComponents
lazy from al_experiments.runtime.hardware import choose_device
lazy from al_experiments.study.protocol import read_explicit_settings
lazy from analysis.files.output import write_files
lazy from analysis.studies import collection
lazy from analysis.studies.diagnosis import diagnose_batches
lazy from analysis.studies.statistics import run_summaries
lazy from evibald.reproduction import reproduce_paper
lazy from paper_figures.studies import gallery, paper


@options.add_reading_options
def study(
    data: Annotated[
        str,
        Option(
            help="cifar10, digits, digits-0-1, breast-cancer, two-gaussians, three-gaussians, or a "
            "path: CIFAR-10's files, Parquet, IDX, an .npz, or a table with --label."
        ),
    ],
    out: Annotated[Path, Option(help="The study's directory. Run again to resume or extend it.")],
    reading: options.Reading,
    protocol: Annotated[
        str, Option(help="paper, paper-32, digits, logistic or a TOML file.")
    ] = "paper",
    strategies: Annotated[
        str | None, Option(help="Names, as in evi-bald,margin-coverage,random.")
    ] = None,
    seeds: Annotated[int | None, Option(help="How many seeds to run.")] = None,
    rounds: Annotated[int | None, Option(help="How many queries to make.")] = None,
    query_size: Annotated[int | None, Option(help="Labels per query.")] = None,
    epochs: Annotated[int | None, Option(help="Epochs per round.")] = None,
    assignments: options.Assignments = None,
    model: options.Model = None,
    features: options.Features = None,
    text: options.Text = None,
    label: options.Label = None,
    unlabelled: options.Unlabelled = None,
    device: options.Device = "auto",
    workers: Annotated[
        int | None, Option(help="Jobs at a time: one per core, or 3 on a GPU.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Send the runs to this Dask scheduler.")
    ] = None,
) -> None:
    """Run an active-learning study, and store its results."""
    names = None if strategies is None else split_commas(strategies)
    overrides = options.parse_settings(
        assignments,
        strategies=names,
        seeds=seeds,
        rounds=rounds,
        query_size=query_size,
        epochs=epochs,
    )
    settings = load_protocol(protocol, **overrides)
    custom = CustomComponents(load_function(model) if model else None)
    settings.require_applicable(read_explicit_settings(protocol) | overrides, custom)
    choose_device(device, remote=scheduler is not None)
    markers = options.join_markers(unlabelled)
    table = vars(reading) | {"label": label, "text": text, "unlabelled": markers}
    with show_progress("Features", is_shown=bool(features or text)) as advance:
        dataset = load_data(
            data, features=features, device=device, progress=advance, note=print_note, **table
        )
    with show_progress("Study") as advance:
        results = run_study(
            dataset,
            settings,
            model=custom.model,
            out=out,
            device=device,
            workers=workers,
            scheduler=scheduler,
            progress=advance,
        )
    summary = run_summaries(results).groupby("strategy", as_index=False)
    means = summary.agg(
        seeds=("seed", "count"), mean_accuracy=("area", "mean"), final_accuracy=("final", "mean")
    )
    losses = run_summaries(results, "log_loss").groupby("strategy").final.mean()
    means["final_log_loss"] = [f"{loss:.4f}" for loss in losses]
    print(means.to_string(index=False, float_format="{:.2%}".format))


def reproduce(
    out: Annotated[
        Path, Option(help="The directory for index.html, the figures and their data.")
    ] = Path("report"),
    data: Annotated[
        str, Option(help="digits; or cifar10 or a path, to run the paper's whole protocol again.")
    ] = "digits",
    device: options.Device = "auto",
) -> None:
    """Run a study, judge the paper's claims and write the report."""
    print_note(f"wrote {reproduce_paper(out, data, device)}")


def figures(
    out: Annotated[Path, Option(help="The directory for the figures and their data.")],
    results_dir: Annotated[
        Path | None, Argument(help="A study, or a directory of them; by default the recorded ones.")
    ] = None,
    data: Annotated[
        str | None, Option(help="The main study's images, to draw what each strategy picked.")
    ] = None,
) -> None:
    """Draw the paper's figures and ours from stored results."""
    with show_progress("Figures") as advance:
        studies = (
            collection.load_studies(results_dir)
            if results_dir
            else collection.load_recorded_studies()
        )
        if data is not None:
            studies = _add_diagnosis(studies, data)
        exhibits = gallery.plot_study_exhibits(studies)
        files = paper.render_table1(paper.build_table1(gallery.get_timed_study(studies).results))
        for done, exhibit in enumerate(exhibits, 1):
            files |= exhibit.render_files()
            advance(done / len(exhibits))
        write_files(out, files, group="figures")
    for exhibit in exhibits:
        print(f"{exhibit.name}: {exhibit.caption}")
    print_note(f"wrote {len(exhibits)} figures and table1 to {out}")


def _add_diagnosis(studies: collection.Studies, data: str) -> collection.Studies:
    main, dataset = collection.get_main_study(studies), load_data(data)
    if dataset.describe_content()["sha256"] != main.data["sha256"]:
        raise ValueError(f"{data} is not the data of this study, {main.data['name']}")
    diagnosed = main._replace(diagnosis=diagnose_batches(main.results, dataset.train_inputs))
    return {name: diagnosed if study is main else study for name, study in studies.items()}
