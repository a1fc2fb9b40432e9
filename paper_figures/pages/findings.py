"""The report's opening sentences, computed from its results."""

from collections import Counter
from collections.abc import Mapping, Sequence

from analysis.claims.ledger import Entry
from analysis.remainder.auditing import Audit
from analysis.remainder.tolerance import tolerance_region
from analysis.studies import collection, statistics
from analysis.studies.collection import Studies, Study
from paper_figures.drawing.names import get_display_name


def describe_remainder(classes: int) -> str:
    low, unit = tolerance_region("peak", classes=classes, floor=[0.01, 1], alpha_0=1e9).limit_error
    return (
        "A large total α₀ does not make the Taylor score accurate. However large one class's α is, "
        f"the score stays {unit:.0%} too high if the other classes have α = 1, and {1 + low:.0f} "
        "times the exact score if they have α = 0.01."
    )


def describe_picks(audits: Mapping[str, Audit], data: str) -> str:
    overlaps = ", ".join(
        f"{audit.batch_overlap:.0%} with α = {head}" for head, audit in audits.items()
    )
    return (
        f"On {data}, the share of a batch that both the Taylor and exact scores pick is {overlaps}."
    )


def describe_difference(
    study: Study, setting: str, strategies: Sequence[str] = ("evi-bald", "exact-bald")
) -> str:
    clauses = []
    for strategy in strategies:
        row = statistics.compare_with_random(study.results, strategy)
        size = statistics.format_difference(row)[1:]
        side = "above" if row.difference > 0 else "below"
        caveat = " (no difference shown)" if row.verdict == "no difference shown" else ""
        clauses.append(
            f"{get_display_name(strategy)} was {size} points {side} random sampling{caveat}"
        )
    return f"{setting}, over the learning curve and {row.seeds} seeds, {', and '.join(clauses)}."


def describe_recorded(studies: Studies) -> list[str]:
    main = studies[collection.MAIN]
    sentences = [describe_difference(main, "In the recorded CIFAR-10 runs, with our defaults")]
    others = collection.build_conditions_table(studies)[1:]
    sides = {
        "lower": "below random",
        "no difference shown": "not shown to differ from it",
        "higher": "above it",
    }
    for verdict, side in sides.items():
        if len(rows := others[others.verdict == verdict].to_records()):
            listed = "; ".join(
                f"{collection.get_title(studies, row.study)} ({statistics.format_difference(row)})"
                for row in rows
            )
            sentences[-1] += f" Studies in which Evi-BALD was {side}: {listed}."
    if batches := studies.get(collection.BATCHES):
        covering = ("margin-coverage", "exact-bald-coverage")
        sentences.append(
            describe_difference(batches, "Recorded with batches that cover the pool", covering)
        )
    return sentences


def describe_logistic(studies: Studies) -> str:
    rows = {
        n: statistics.compare_with_random(s.results, "information-gain") for n, s in studies.items()
    }
    clauses = [f"{statistics.format_difference(row)} on {name}" for name, row in rows.items()]
    return f"For logistic models, information gain minus random is {', '.join(clauses)} (points)."


def describe_ledger(entries: Sequence[Entry]) -> str:
    counts = Counter(entry.verdict for entry in entries)
    untested = f" The evidence leaves {counts['untested']} open." if counts["untested"] else ""
    return (
        f"Of {len(entries)} claims in the ledger, {counts['fails']} fail, {counts['conditional']} "
        f"hold only under a condition and {counts['holds']} hold.{untested}"
    )
