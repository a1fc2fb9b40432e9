import json
import runpy
from pathlib import Path

import pandas as pd
import pytest

from evibald import cli

SOURCE = "import numpy as np\n\n\ndef gain(x):\n    return np.exp(x) - 1\n"
ARGUMENTS = ["formula.py:gain", "--inputs", "0:10"]


@pytest.fixture(autouse=True)
def formula_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("formula.py").write_text(SOURCE)


def test_repair_writes_the_source_and_the_page(capsys):
    assert (
        cli.run_command(["repair", *ARGUMENTS, "--json", "--out", "new.py", "--page", "page"]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["error_after"] < 1e-10 < result["error_before"]
    assert Path("new.py").read_text() == result["source"]
    assert runpy.run_path("new.py")["gain"](1e-20) == 1e-20
    assert Path("formula.py").read_text() == SOURCE
    assert {x.suffix for x in Path("page").glob("repair_errors.*")} == {".png", ".pdf", ".csv"}
    errors = pd.read_csv("page/repair_errors.csv").groupby("function").error.max()
    assert errors["repaired"] == pytest.approx(result["error_after"], abs=0)


@pytest.mark.parametrize("name", ["formula.py", "other.py"])
def test_repair_does_not_replace_a_user_file(name, capsys):
    Path(name).write_text(SOURCE)
    assert cli.run_command(["repair", *ARGUMENTS, "--out", name]) == 2
    assert (
        "would overwrite" if name == "formula.py" else "not be replaced"
    ) in capsys.readouterr().err
    assert Path(name).read_text() == SOURCE


def test_unverified_repair_exits_with_1_and_writes_no_source():
    assert cli.run_command(["repair", *ARGUMENTS, "--timeout", "1e-6", "--out", "new.py"]) == 1
    assert not Path("new.py").exists()


def test_failed_check_names_a_repair_command_that_works(capsys):
    assert cli.run_command(["check", *ARGUMENTS]) == 1
    command = capsys.readouterr().err.partition("evibald repair ")[2].split()
    assert command == ARGUMENTS
    assert cli.run_command(["repair", *command]) == 0
    assert "return np.expm1(x)" in capsys.readouterr().out
