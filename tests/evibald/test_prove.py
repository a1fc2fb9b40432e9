import json

import pandas as pd
import pytest

from evibald import cli

FORMULAS = """
def pade(x):
    return 2 * x / (2 + x)

def identity(x):
    return x
"""


@pytest.fixture(autouse=True)
def formula_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "formulas.py").write_text(FORMULAS)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("formulas.py:pade numpy:log1p --inputs 0.01:1 --rtol 0.04", "proved"),
        ("formulas.py:pade numpy:log1p --inputs 0.01:1 --rtol 0.03", "refuted"),
        ("numpy:sin formulas.py:identity --inputs 0:1 --rtol 0.2", "undecided"),
    ],
)
def test_prove_prints_json_and_exits_with_0_only_if_proved(arguments, status, capsys):
    assert cli.run_command(["prove", *arguments.split(), "--json"]) == (status != "proved")
    result = json.loads(capsys.readouterr().out)
    assert result["status"] == status
    assert (result["counterexample"] is not None) == (status == "refuted")


def test_prove_writes_a_figure_and_its_boxes_for_each_class_count(tmp_path, capsys):
    arguments = "prove taylor_bald --rtol 0.15 --max-alpha 100 --classes 2,10 --out page"
    assert cli.run_command(arguments.split()) == 1
    assert "alpha = [1.0] * 9 + [100.0] * 1," in capsys.readouterr().out
    assert "The error bound is refuted" in (tmp_path / "page/index.html").read_text("utf-8")
    names = {f"boxes_{k}_classes.{kind}" for k in (2, 10) for kind in ("png", "pdf", "csv")}
    assert names <= {path.name for path in (tmp_path / "page").iterdir()}
    boxes = pd.read_csv(tmp_path / "page/boxes_2_classes.csv")
    assert set(boxes.state) == {"proved", "refuted", "open"}
    assert boxes[boxes.state == "proved"].max_error.max() <= 0.15
    assert boxes[boxes.state == "refuted"]["alpha[0] high"].max() < 2


def test_prove_boxes_of_one_variable_partition_its_range(tmp_path):
    arguments = "prove formulas.py:pade numpy:log1p --inputs 0:1000 --atol 1 --out page"
    assert cli.run_command(arguments.split()) == 1
    boxes = pd.read_csv(tmp_path / "page/boxes.csv").sort_values("x low")
    assert [0, *boxes["x high"]] == [*boxes["x low"], 1000]


@pytest.mark.parametrize(
    ("option", "message"),
    [("--inputs=0:one", "must be two numbers"), ("--classes=two", "must be integers")],
)
def test_prove_names_an_invalid_option(option, message, capsys):
    assert cli.run_command(["prove", "taylor_bald", option]) == 2
    assert message in capsys.readouterr().err
