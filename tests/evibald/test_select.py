import io

import numpy as np
import pandas as pd
import pytest

from al_experiments import select
from analysis.files.reading import table as reading
from evibald import cli


@pytest.fixture
def table(blobs):
    frame = pd.DataFrame(blobs.train_inputs.round(3), columns=list("abcdef"))
    frame.insert(0, "key", [f"{row:04}" for row in range(200)])
    names = np.array(["ant", "honey bee", "cat"])[blobs.train_labels]
    return frame.assign(kind=pd.Series(names).where(frame.index % 10 == 3))


@pytest.fixture
def run(tmp_path, capsysbinary):
    def run_select(content, *arguments):
        path = tmp_path / "table"
        path.write_bytes(content := content.encode() if isinstance(content, str) else content)
        status = cli.run_command(["select", str(path), "--batch-size", "6", *arguments])
        out, err = capsysbinary.readouterr()
        assert path.read_bytes() == content
        return (pd.read_csv(io.BytesIO(out), dtype=str) if status == 0 else None), err.decode()

    return run_select


COLUMN_OPTIONS = ("--label", "kind", "--id", "key")


def number_features(table):
    return table.rename(columns=dict(zip("abcdef", range(6), strict=True)))


WRITERS = {
    "csv": lambda t: t.to_csv(index=False),
    "label first": lambda t: t[["kind", *t.columns[:-1]]].to_csv(index=False, sep="\t"),
    "excel": lambda t: (
        "\ufeff" + t.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    ),
    "no last comma": lambda t: t.to_csv(index=False).replace(",\n", "\n"),
    "no last tab": lambda t: t.to_csv(index=False, sep="\t").replace("\t\n", "\n"),
    "R": lambda t: t.to_csv(index=False, na_rep="NA"),
    "padded": lambda t: t.to_csv(index=False, na_rep=" ").replace("cat\n", " cat \n", 2),
    "numbered features": lambda t: number_features(t).to_csv(index=False),
    "room for notes": lambda t: t.assign(notes="").to_csv(index=False),
    "vectors": lambda t: t[["key", "kind"]].assign(e=t[list("abcdef")].values.tolist()).to_csv(),
    "labels in lists": lambda t: t.assign(kind=[[x] if x == x else [] for x in t.kind]).to_csv(),
    "id-like names": lambda t: t.rename(columns={"a": "mass_index", "b": "id"}).to_csv(index=False),
    "other case": lambda t: t.rename(columns=str.upper).rename(columns={"KEY": "key"}).to_csv(),
    "JSON Lines": lambda t: t.to_json(orient="records", lines=True),
    "xlsx": lambda t: t.to_excel(stream := io.BytesIO()) or stream.getvalue(),
    "pandas index": lambda t: t.to_csv(),
    "parquet": lambda t: t.astype({"kind": "category"}).to_parquet(),
    "embedding": lambda t: t[["key", "kind"]].assign(e=list(t[list("abcdef")].values)).to_parquet(),
}


@pytest.mark.parametrize("writer_name", WRITERS)
def test_command_picks_equal_the_python_api(run, table, writer_name):
    expected = select(table[list("abcdef")], table.kind, 6)
    picks, _ = run(WRITERS[writer_name](table), *COLUMN_OPTIONS)
    assert picks.columns.str.lower().tolist() == [
        "key",
        *expected.columns[1:],
        "predicted_label",
        "probability",
        "kind",
    ]
    assert picks.key.tolist() == table.key[expected.row].tolist()
    assert picks.score.map(float).tolist() == expected.score.tolist()


def test_repeated_select_exhausts_the_pool(run, table):
    table = table[:14].assign(kind=None)
    for size in (6, 6, 2, 0):
        picks, _ = run(table.to_csv(index=False), *COLUMN_OPTIONS)
        is_picked = table.key.isin(picks.key)
        assert is_picked.sum() == table.kind[is_picked].isna().sum() == size
        table.loc[is_picked, "kind"] = np.where(table.a[is_picked] > 1.5, "x", "y")


def test_headerless_table_may_have_an_empty_label_column(run, table):
    content = table.assign(kind=None).to_csv(index=False, header=False)
    picks, err = run(content, "--label", "8", "--id", "1")
    assert picks.id.nunique() == 6
    assert "two classes" in err


def test_output_has_line_numbers_without_unique_ids(run, table):
    expected = [f"line {row + 2}" for row in select(table[list("abcdef")], table.kind, 6).row]
    assert (
        run(table.drop(columns="key").to_csv(index=False), *COLUMN_OPTIONS[:2])[0].place.tolist()
        == expected
    )
    picks, err = run(table.assign(key="=same").to_csv(index=False), *COLUMN_OPTIONS)
    assert (picks.place.tolist(), set(picks.key)) == (expected, {"'=same"})
    assert "share an id" in err


def test_picks_are_independent_of_the_block_size(run, table, monkeypatch):
    content = table.drop(columns="key").to_csv(index=False)
    expected, _ = run(content, *COLUMN_OPTIONS[:2])
    monkeypatch.setattr(reading, "BLOCK_CELLS", 1)
    pd.testing.assert_frame_equal(run(content, *COLUMN_OPTIONS[:2])[0], expected)


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 205), pd.Index(np.arange(200) ** 2)])
def test_parquet_index_can_be_the_id(run, table, index):
    picks, _ = run(
        table.drop(columns="key").set_index(index.rename("key")).to_parquet(), *COLUMN_OPTIONS
    )
    assert picks.key.map(int).tolist() == list(
        index[select(table[list("abcdef")], table.kind, 6).row]
    )


def test_columns_choose_the_features(run, table):
    picks, _ = run(table.to_csv(index=False), *COLUMN_OPTIONS, "--columns", "a,b")
    assert picks.key.tolist() == table.key[select(table[["a", "b"]], table.kind, 6).row].tolist()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda t: t.assign(kind=t.kind.mask(t.index == 0, "Cat")), "'Cat' and 'cat' differ"),
        (lambda t: t.assign(b=t.b.mask(t.index == 5, "x")), "line 7, column 3 ('b'): 'x' is not"),
        (lambda t: t.assign(kind=t.kind.fillna("-1")), "--unlabelled -1"),
        (lambda t: t.assign(kind=t.kind.fillna("?").replace("cat", "NA")), "--unlabelled '?'"),
        (lambda t: t.assign(kind=t.kind.mask(t.index == 0, "['ant', 'cat']")), "several labels"),
        (lambda t: t.assign(kind=t.kind.mask(t.index == 0, "ant;cat")), "several labels"),
        (lambda t: t.assign(b=t.b * 1e200), "too large"),
        (lambda t: t.drop(columns="kind"), "no column 'kind'"),
        (lambda t: t[["key", "kind"]], "at least one of numbers"),
    ],
)
def test_select_errors_are_one_line_that_names_the_cause(run, table, corrupt, message):
    picks, err = run(corrupt(table).to_csv(index=False), *COLUMN_OPTIONS)
    assert picks is None
    assert message in err
    assert err.count("\n") == 1


@pytest.mark.parametrize(
    ("corrupt", "arguments"),
    [
        (lambda kind: kind.fillna("-1"), ["--unlabelled", "-1"]),
        (lambda kind: kind.fillna("?").replace("cat", "NA"), ["--unlabelled", "?"]),
        (lambda kind: kind.replace("cat", "Nan"), []),
    ],
)
def test_unlabelled_option_separates_markers_from_classes(run, table, corrupt, arguments):
    picks, _ = run(
        table.assign(kind=corrupt(table.kind)).to_csv(index=False),
        *COLUMN_OPTIONS,
        *arguments,
        "--batch-size",
        "200",
    )
    assert set(picks.key) == set(table.key[table.kind.isna()])


def test_file_and_frame_encode_categories_and_missing_values_equally(run, table):
    table = table.assign(
        b=table.b.mask(table.index % 7 == 0), sex=["f", "m", "f", None] * 50, ill=table.c > 0
    )
    picks, err = run(table.to_csv(index=False), *COLUMN_OPTIONS)
    assert "encoded the categories of sex, ill; filled and marked 29 missing values" in err
    with pytest.warns(UserWarning, match="encoded the categories of sex, ill"):
        expected = select(table.set_index("key").drop(columns="kind"), table.kind.to_numpy(), 6)
    assert picks.key.tolist() == expected.index.tolist()


def test_escaped_ids_identify_their_rows(run, table, tmp_path):
    table = table.assign(
        key=["-X" * (row % 2) + "'=" * (row % 3) + f"k{row}" for row in range(200)]
    )
    picks, _ = run(table.to_csv(index=False), *COLUMN_OPTIONS)
    keys = table.key[picks.place.str.removeprefix("line ").astype(int) - 2].tolist()
    assert [key.removeprefix("'") for key in picks.key] == keys
    assert (
        cli.run_command(
            [
                "select",
                f"{tmp_path}/table",
                *COLUMN_OPTIONS,
                "--batch-size=6",
                f"--out={tmp_path}/o.parquet",
            ]
        )
        == 0
    )
    assert pd.read_parquet(tmp_path / "o.parquet").key.tolist() == keys
