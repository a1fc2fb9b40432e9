import matplotlib as mpl
import pytest
from matplotlib.figure import Figure

import paper_figures
from al_experiments.acquisition.strategies import get_built_in_strategies
from analysis import load_results, paired_differences
from paper_figures.drawing.colours import assign_colours


@pytest.fixture(scope="module")
def results():
    return load_results(["recorded:batches-digits", "recorded:fashion-mnist"])


def test_learning_curves_use_the_callers_axes_and_style(results):
    with mpl.rc_context({"lines.linewidth": 7, "font.size": 21}):
        axes = Figure().subplots()
        assert (
            paper_figures.plot_learning_curves(results, axes, colours={"evi-bald": "red"}) is axes
        )
    lines = {line.get_label(): line for line in axes.lines}
    assert len({line.get_color() for line in axes.lines}) == len(lines) == 7
    assert (lines["evi-bald"].get_color(), lines["evi-bald"].get_linewidth()) == ("red", 7)
    final = results.query("strategy == 'evi-bald' and round == 20").accuracy.mean()
    assert lines["evi-bald"].get_ydata()[-1] == pytest.approx(100 * final)


def test_plotted_differences_equal_the_table(results):
    axes = paper_figures.plot_paired_differences(results, Figure().subplots(), metric="final")
    points = [line.get_xdata()[0] for line in axes.lines if line.get_marker() == "o"]
    names = [label.get_text() for label in axes.get_yticklabels()]
    expected = 100 * paired_differences(results, metric="final").set_index("strategy").difference
    assert dict(zip(names, points, strict=True)) == pytest.approx(expected.to_dict())


def test_latex_table_has_escaped_names_and_mean_accuracies():
    results = load_results("recorded:fashion-mnist").replace({"strategy": {"margin": "a_b%"}})
    final = results.query("strategy == 'a_b%' and labels == 1290").accuracy.mean()
    assert rf"a\_b\% & ${100 * final:.1f} \pm" in paper_figures.latex_table(results, [1290])


@pytest.mark.parametrize("name", ["[v2] margin", "*margin", " [a]"])
def test_latex_row_is_not_an_argument_of_the_line_break(name):
    results = load_results("recorded:fashion-mnist").replace({"strategy": {"margin": name}})
    assert f"\n{{}}{name} &" in paper_figures.latex_table(results)


def test_every_strategy_has_a_distinct_colour():
    names = [
        *get_built_in_strategies("mlp"),
        *get_built_in_strategies("logistic"),
        *(f"own-{n}" for n in range(10)),
    ]
    assert len(set(assign_colours(names).values())) == len(set(names))


def test_plotted_differences_follow_the_baseline_column_colours_and_names():
    results = load_results("recorded:batches-digits")
    options = {"baseline": "margin", "column": "log_loss"}
    style = {"colours": {"random": "red"}, "names": {"random": "Uniform"}}
    axes = paper_figures.plot_paired_differences(results, Figure().subplots(), **options, **style)
    point = next(line for line in axes.lines if line.get_marker() == "o")
    expected = paired_differences(results, **options).set_index("strategy").difference["random"]
    assert (point.get_xdata()[0], point.get_color()) == (pytest.approx(expected), "red")
    assert axes.get_yticklabels()[0].get_text() == "Uniform"
    assert axes.get_xlabel() == "Difference from margin (log_loss)"
