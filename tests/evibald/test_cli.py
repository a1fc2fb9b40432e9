import csv
import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import approx
from al_experiments import PROTOCOLS
from analysis import load_settings
from analysis.claims import ledger
from analysis.claims.claim import Claim
from analysis.files.reading import table as reading
from evibald import cli
lazy import analysis

NAMES = list(approx.Decomposition._fields)


def parse_table(text):
    return pd.read_csv(io.StringIO(text), dtype=str).map(float)


def test_score_prints_every_digit(run_cli, rng):
    alpha = rng.lognormal(0, 40, (50, 3))
    np.savetxt("a.txt", alpha)
    printed = run_cli("score a.txt").out
    assert list(parse_table(printed)) == NAMES
    np.testing.assert_array_equal(parse_table(printed).T, approx.decompose(alpha))
    run_cli("score a.txt --out b.csv")
    run_cli("score a.txt --out b.parquet")
    assert Path("b.csv").read_text() == printed
    np.testing.assert_array_equal(pd.read_parquet("b.parquet"), parse_table(printed))


def test_score_converts_evidence_and_logits_in_float64(run_cli):
    values = np.array([[1e-9, 3e-9]], np.float32)
    np.save("a.npy", values)
    wide = values.astype(float)
    assert parse_table(run_cli("score a.npy --from evidence").out).bald[0] == approx.bald(wide + 1)
    assert parse_table(run_cli("score a.npy --from logits --head exp").out).bald[0] == approx.bald(
        np.exp(wide)
    )
    assert "needs a --head" in run_cli("score a.npy --from logits", 2).err


def test_ids_are_escaped_in_csv_and_html(run_cli):
    ids = ["=1+1", "-7", "@x", "-2+3", " +cmd", 'a"b,c', "<script>x</script>", "007"]
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["=name", "a", "b"], *([i, 1.5, 0.001 * 9 ** abs(6 - n)] for n, i in enumerate(ids))]
        )
    cells = [row[0] for row in csv.reader(io.StringIO(run_cli("score a.csv --id 1").out))]
    assert cells == ["'=name", "'=1+1", "-7", "'@x", "'-2+3", "' +cmd", *ids[5:]]
    run_cli("audit a.csv --id 1 --batch-size 2 --out page")
    page = Path("page/index.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_score_error_names_its_location_and_leaves_the_output_unchanged(run_cli, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_CELLS", 64)
    Path("a.csv").write_text("a,b\n" + "1.5,2\n" * 100 + "3,-0.5\n")
    Path("b.csv").write_text("earlier")
    message = run_cli("score a.csv --out b.csv", 2).err
    assert "a.csv: line 102, column 2 ('b'): alpha is -0.5" in message
    assert "would overwrite" in run_cli("score a.csv --out a.csv", 2).err
    assert sorted(path.name for path in Path().iterdir()) == ["a.csv", "b.csv"]
    assert Path("b.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("score missing.csv", "missing.csv"),
        ("score .", "no rows"),
        ("score", "FILE"),
        ("scores", "scores"),
        ("audit a --batch-size 0", "--batch-size"),
        ("grid --alpha0 1:2", "alpha_0=1:2"),
        ("check nowhere:f", "could not load nowhere:f"),
        ("study --data digits --out o --protocol x", "unknown protocol 'x'"),
    ],
)
def test_errors_are_one_line_that_names_the_cause(run_cli, command, cause):
    out, err = run_cli(command, 2)
    assert out == ""
    assert cause in err


def test_score_warns_about_probabilities(run_cli):
    Path("a.csv").write_text("0.33,0.33,0.33\n0.1,0.2,0.7\n")
    assert "probably probabilities" in run_cli("score a.csv").err


def test_audit_matches_the_python_api(run_cli, rng):
    alpha = rng.lognormal(size=(200, 3))
    np.save("a.npy", alpha)
    expected = analysis.audit(alpha, 10)
    assert json.loads(run_cli("audit a.npy --batch-size 10 --json").out) == expected.to_dict()
    assert run_cli("audit a.npy --batch-size 10").out.splitlines()[-1] == expected.advice


@pytest.mark.parametrize(
    ("options", "figure"),
    [
        ("--classes 10 --floor 0.1,1 --alpha0 1:1e6:20", "error_against_total"),
        ("--shape uniform --classes 5", "error_against_order"),
        ("--shape beta --axis a=1:9:5:linear", "error_map"),
        ("--shape simplex --alpha0 5", "simplex"),
        ("--shape custom --axis x=1,2 --axis y=3 --axis z=1:50:4", "error_map"),
    ],
)
def test_grid_writes_the_table_and_figures(run_cli, options, figure):
    assert "verdict" in run_cli(f"grid {options} --out g.csv --figures f").out
    assert pd.read_csv("g.csv").relative_error.notna().all()
    assert Path(f"f/{figure}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("variances", "figure"), [("0.1:10:5", "error_map"), ("2", "error_curve")])
def test_grid_maps_functions_of_named_axes(run_cli, variances, figure):
    Path("mine.py").write_text(
        "import approx, scipy\nexact = approx.expectation(scipy.special.expit, 'normal')\n"
    )
    pair = "--approximation logistic.moderated --exact mine.py:exact"
    axes = f"--axis mean=-10:10:11 --axis variance={variances}"
    assert "met for" in run_cli(f"grid {pair} {axes} --out g.csv --figures f").out
    assert pd.read_csv("g.csv")["mean"].unique().tolist() == list(range(-10, 11, 2))
    assert Path(f"f/{figure}.png").read_bytes().startswith(b"\x89PNG")


def test_chunked_grid_equals_the_single_chunk_grid(run_cli, monkeypatch):
    def run_grid(name):
        axes = "--classes 10,3 --floor 1e9,1,10,1,0.1 --alpha0 50,1e3,1e6"
        out, _ = run_cli(f"grid {axes} --out {name}.csv --figures {name}")
        return out, Path(f"{name}.csv").read_text(), Path(name, "error_map.csv").read_text()

    expected = run_grid("whole")
    monkeypatch.setattr("analysis.remainder.grids.CHUNK_POINT_COUNT", 1)
    assert run_grid("parts") == expected
    assert len(expected[1].splitlines()) == 24


def test_verify_fails_only_if_a_check_raises(run_cli, monkeypatch):
    monkeypatch.setitem(PROTOCOLS, "logistic", replace(PROTOCOLS["logistic"], seeds=3, rounds=5))
    entries = json.loads(run_cli("verify --json").out)
    assert {tuple(entry) for entry in entries} == {("claim", "source", "verdict", "evidence")}
    assert "fails" in {entry["verdict"] for entry in entries}
    broken = ledger.verify([Claim("A claim.", "here", lambda: 1 / 0)])
    monkeypatch.setattr(ledger, "verify", lambda *_: broken)
    assert "ZeroDivisionError" in run_cli("verify", 1).out


def test_check_exit_status_reflects_the_verdict(run_cli):
    Path("analysis.py").write_text("import approx\ndef mine(a): return approx.taylor_bald(a)\n")
    assert "passed" in run_cli("check approx:bald --classes 2,3").out
    assert "expected" in run_cli("check analysis:mine --classes 2", 1).out
    run_cli("check analysis.py:mine --classes 2 --quantity taylor_bald")


def test_check_reports_the_culprit_line_in_json_and_on_a_page(run_cli):
    Path("mine.py").write_text(
        "import numpy as np\ndef naive(x):\n    return np.log(1 + x)  # <b>\n"
        "def careful(x):\n    return np.log1p(x)\n"
    )
    report = json.loads(run_cli("check mine.py:naive --inputs 0:1 --json --out page", 1).out)
    assert (report["diagnosis"], report["culprit"]["line"]) == ("unstable", 3)
    assert (
        "<mark>    return np.log(1 + x)  # &lt;b&gt;</mark>" in Path("page/index.html").read_text()
    )
    run_cli("check mine.py:careful --inputs 0:1 --against numpy:log1p --dtype float32")
    assert "give one" in run_cli("check mine.py:naive --rounding --against bald", 2).err


def test_grid_and_audit_evaluate_a_custom_pair(run_cli):
    Path("mine.py").write_text("def half(alpha):\n    return 0.5 / alpha.sum(-1)\n")
    pair = "--approximation mine.py:half --exact bald"
    assert (
        "approximation is half"
        in run_cli(f"grid --classes 2 {pair} --figures maps --out g.parquet").out
    )
    table = pd.read_csv("maps/error_map.csv")
    np.testing.assert_allclose(table.approximation, 0.5 / table.alpha_0)
    Path("pool.csv").write_text("1.5,2\n3,4.5\n0.1,0.2\n")
    report = json.loads(run_cli(f"audit pool.csv --batch-size 1 {pair} --json --out page").out)
    assert "half" in report["advice"]
    assert "Taylor" not in Path("page/index.html").read_text()
    assert "order 4" in run_cli("audit pool.csv --order 4").out


def test_audit_of_draws_reports_each_approximation(run_cli, rng):
    np.save("draws.npy", logits := rng.normal(size=(5, 30, 3)))
    report = json.loads(run_cli("audit draws.npy --from draw-logits --batch-size 5 --json").out)
    assert list(report) == ["dirichlet", "taylor", "variance", "advice"]
    assert report == analysis.audit(logits, 5, logits=True).to_dict()
    assert "are logits" in run_cli("audit draws.npy --from draws", 2).err


@pytest.mark.parametrize("command", ["check", "repair"])
def test_help_lists_every_supported_array_library(run_cli, command):
    assert "NumPy, SciPy, torch or JAX" in " ".join(run_cli(f"{command} --help").out.split())


def test_version_prints_a_semantic_version(run_cli):
    assert re.fullmatch(r"evibald \d+\.\d+\.\d+\n", run_cli("--version").out)


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "evibald", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert not {"torch", "matplotlib", "numpy"} & set(imports)


def test_reproduce_writes_one_self_contained_page(run_cli, monkeypatch):
    monkeypatch.setitem(
        PROTOCOLS, "digits", replace(PROTOCOLS["digits"], seeds=2, rounds=2, epochs=10)
    )
    monkeypatch.setitem(PROTOCOLS, "logistic", replace(PROTOCOLS["logistic"], seeds=2, rounds=20))
    assert run_cli("reproduce --out report").err.count("evibald: stage: ") == 4
    page = Path("report/index.html").read_text()
    assert set(re.findall(r'(?:src|href)="(data:|#|.)', page)) == {"data:", "#"}
    figures = sorted(path.stem for path in Path("report").glob("*.png"))
    assert {"ratio_map", "learning_curves", "picks"} <= set(figures)
    assert all(len(pd.read_csv(f"report/{name}.csv")) for name in figures)
    assert all(f"{name}.csv" in page for name in figures)
    assert "on digits, over the learning curve and 2 seeds" in page


@pytest.mark.parametrize("command", ["audit a.csv --out site", "reproduce --out site"])
def test_a_users_page_is_never_replaced(run_cli, command):
    Path("a.csv").write_text("1.5,2\n3,4\n")
    Path("site").mkdir()
    Path("site/index.html").write_text("mine")
    assert "index.html is not as evibald wrote it" in run_cli(command, 2).err
    assert [(path.name, path.read_text()) for path in Path("site").iterdir()] == [
        ("index.html", "mine")
    ]


def test_outputs_are_replaced_until_they_are_edited(run_cli):
    for alpha in ([[1.5, 2], [3, 4]], [[1.5, 7], [3, 4]]):
        np.savetxt("a.csv", alpha, delimiter=",")
        run_cli("audit a.csv --out site")
        written = pd.read_csv("site/picks.csv").sort_values("row")
        np.testing.assert_allclose(written.bald, approx.bald(alpha))
    Path("site/picks.csv").write_text("notes")
    assert "picks.csv is not as evibald wrote it" in run_cli("audit a.csv --out site", 2).err
    assert Path("site/picks.csv").read_text() == "notes"


def test_output_is_utf_8_for_any_terminal_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO(), "cp1252"))
    monkeypatch.setattr(ledger, "verify", lambda *_: [ledger.Entry("α₀", "", "holds", "")])
    monkeypatch.setitem(PROTOCOLS, "logistic", replace(PROTOCOLS["logistic"], seeds=1, rounds=1))
    assert cli.run_command(["verify"]) == 0
    sys.stdout.flush()
    assert "α₀" in buffer.getvalue().decode()


def test_study_accepts_set_and_model_options(run_cli):
    Path("net.py").write_text(
        "from torch import nn\n"
        "def make(shape, k): return nn.Sequential(nn.Flatten(), nn.Linear(64, k))"
    )
    study = "study --data digits --strategies random --seeds 1 --rounds 0 --epochs 1"
    run_cli(
        f"{study} --out a --set kl_weight=0.1 --set head=exp+1 --set hidden=8 --set warm_start=true"
    )
    settings = load_settings("a")["settings"]
    assert [settings[k] for k in ("kl_weight", "head", "hidden", "warm_start")] == [
        0.1,
        "exp+1",
        [8],
        True,
    ]
    run_cli(f"{study} --out b --model net.py:make")
    assert load_settings("b")["settings"]["model"]
    for options, cause in {
        "--set epochs=2": "one setting once",
        "--set kl=1": "unknown setting 'kl'",
        "--id 1": "apply only to a table",
        "--model net.py:make --set hidden=8": "hidden does not apply",
    }.items():
        assert cause in run_cli(f"{study} --out c {options}", 2).err


@pytest.mark.parametrize("is_pipe", [False, True])
def test_standard_input_is_not_overwritten(run_cli, monkeypatch, is_pipe):
    Path("a.csv").write_bytes(content := b"1.5,2\n")
    with Path("a.csv").open("rb") as file:
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(content) if is_pipe else file)
        )
        assert "would overwrite" in run_cli("score - --out a.csv", 2).err
    assert Path("a.csv").read_bytes() == content


@pytest.mark.parametrize(
    "command",
    [
        "score",
        "audit",
        "select --label ID",
        "study --label ID --out o --seeds 1 --rounds 0 --workers 1 --strategies random --data",
    ],
)
def test_reading_options_and_summary_work_in_every_command(run_cli, command):
    rows = "".join(f"{'éx'[row % 2]};{row},5;2,5\n" for row in range(30))
    Path("a.csv").write_bytes(f"id;a;b\n{rows}".encode("cp1252"))
    assert "--encoding cp1252" in run_cli(f"{command} a.csv", 2).err
    assert (
        "read 30 rows; 2 "
        in run_cli(f"{command} a.csv --encoding cp1252 --decimal , --columns A,b").err
    )
