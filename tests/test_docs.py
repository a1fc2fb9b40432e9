import importlib
import inspect
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from al_experiments import PROTOCOLS
from al_experiments.data.pretrained import models
from evibald import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def list_code_blocks(language, pages=PAGES):
    return [
        pytest.param(code, id=page.name)
        for page in pages
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    ]


@pytest.fixture
def example_files(tmp_path, monkeypatch, rng, isolated_cache, request):
    """What the shell examples read."""
    monkeypatch.chdir(tmp_path)
    values = rng.lognormal(size=(80, 13))
    np.savetxt("alpha.csv", values, delimiter=",")
    np.save("logits.npy", values)
    np.savetxt("heart.dat", np.column_stack([values, values[:, 0] > 1]))
    table = pd.DataFrame(values).add_prefix("x").assign(name=[f"n{row}" for row in range(80)])
    table.to_parquet("logits.parquet")
    table.assign(species=["ant", "bee"] * 5 + [""] * 70).to_csv("birds.csv", index=False)
    pd.DataFrame({"review": ["good", "bad", "a film"], "stars": [5, 1, None]}).to_csv("reviews.csv")
    Path("photos").mkdir()
    Image.new("RGB", (9, 9)).save("photos/a.jpg")
    Path("labels.csv").touch()
    tiny = {models.IMAGE_MODEL: "image_model", models.TEXT_MODEL: "text_model"}
    monkeypatch.setattr(models, "_download_model", lambda name: request.getfixturevalue(tiny[name]))


@pytest.mark.parametrize("code", list_code_blocks("python", sorted({*PAGES} - {TUTORIAL})))
def test_python_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "example"})


def test_tutorial_regression_tests_pass_only_after_the_repair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    *steps, test_module = (block.values[0] for block in list_code_blocks("python", [TUTORIAL]))
    exec("".join(steps), script := {"__name__": "example"})
    importlib.invalidate_caches()
    exec(test_module, module := {"__name__": "example"})
    tests = [function for name, function in module.items() if name.startswith("test_")]
    assert len(tests) == 2
    for test in tests:
        test()
    module["compute_loss"] = script["compute_loss"]
    for test in tests:
        with pytest.raises(AssertionError):
            test()


@pytest.mark.parametrize(
    "code", [block for block in list_code_blocks("sh") if "evibald " in block.values[0]]
)
def test_shell_examples_run(code, example_files, monkeypatch):
    monkeypatch.setitem(PROTOCOLS, "logistic", replace(PROTOCOLS["logistic"], seeds=2))
    for line in code.replace("\\\n", "").splitlines():
        # Studies are shortened, and digits replaces the download.
        _, *arguments = shlex.split(line.replace("cifar10", "digits"), comments=True)
        shortened = ["--seeds=2", "--rounds=1", "--epochs=2", "--workers=1"]
        shortened = [x for x in shortened if "logistic" not in line or "epochs" not in x]
        assert cli.run_command(arguments + shortened * (arguments[0] == "study")) == 0


def test_examples_write_to_distinct_paths():
    code = "".join(block.values[0] for block in list_code_blocks("python") + list_code_blocks("sh"))
    written = re.findall(r'(?:--out |--figures |\bout=")([\w.-]+)', code)
    assert len(written) == len(set(written)) > 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_in_docs_exist(page):
    named = re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text(encoding="utf-8"))
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize(
    "package",
    [
        "approx",
        "approx.draws",
        "approx.logistic",
        "approx.testing",
        "analysis",
        "al_experiments",
        "al_experiments.activeml",
        "paper_figures",
    ],
)
def test_exported_functions_document_parameters_result_and_example(package):
    module = importlib.import_module(package)
    functions = filter(inspect.isfunction, (getattr(module, name) for name in module.__all__))
    missing = [
        (function.__name__, section)
        for function in functions
        for section in ("Parameters", "Returns", "Examples")
        if f"\n{section}\n---" not in inspect.getdoc(function)
    ]
    assert missing == []
