"""Which columns are features, and the structure of tables of text."""

import numpy as np
import pandas as pd
import pytest

from al_experiments import Dataset, load_data, select
from al_experiments.data.encoding import encode_features
from analysis.files import accumulator
from analysis.files.labelled_table import read_labelled_table
from analysis.files.reading import ReadOptions

ROWS = np.arange(300)
IS_LABELLED = ROWS % 5 == 0
SHUFFLED = np.random.default_rng(0).permutation(ROWS)
TEXT_ROWS = "good film,pos\nbad film,neg\nfine,\npoor,\n" * 5


@pytest.fixture
def frame(rng):
    u, v = rng.normal(size=(2, len(ROWS))).round(3)
    return pd.DataFrame({"u": u, "v": v, "kind": np.where(IS_LABELLED, ROWS // 150, np.nan)})


@pytest.fixture
def read_frame(tmp_path):
    def read_table(frame, **options):
        frame.to_csv(tmp_path / "table.csv", index=False)
        return read_labelled_table(tmp_path / "table.csv", ReadOptions(label="kind", **options))

    return read_table


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (ROWS + 1001, "a row counter"),
        (5000.0 - 10 * ROWS, "a row counter"),
        (SHUFFLED, "a row counter"),
        (np.cumsum(1 + SHUFFLED % 4), "a row counter"),
        (1_700_000_000_000 + 60_000 * ROWS, "a row counter"),
        (np.where(ROWS == 7, np.nan, ROWS), "a row counter"),
        (np.where(IS_LABELLED, SHUFFLED / 7, np.nan), "filled only on labelled rows"),
        (np.where(IS_LABELLED, 1 + SHUFFLED / 7, 0), "filled only on labelled rows"),
        (np.where(IS_LABELLED | (ROWS < 4), "ann", ""), "filled only on labelled rows"),
        (np.where(IS_LABELLED & (ROWS > 250), "2.5", ""), "filled only on labelled rows"),
        (np.where(IS_LABELLED, "done", "todo"), "filled only on labelled rows"),
        (IS_LABELLED, "filled only on labelled rows"),
    ],
)
def test_metadata_column_is_excluded_and_reported(frame, read_frame, values, reason):
    expected = encode_features(read_frame(frame))
    frame.insert(1, "extra", values)
    table = read_frame(frame)
    np.testing.assert_array_equal(encode_features(table), expected)
    assert f"left out: extra; not used, as {reason}: extra" in table.summary
    assert encode_features(read_frame(frame, columns="u,extra,v")).shape[1] > 2


@pytest.mark.parametrize(
    "values",
    [ROWS // 3, ROWS / 7, SHUFFLED**3, (ROWS == 5) * 1, np.where(ROWS % 4, np.nan, SHUFFLED / 7)],
)
def test_measured_column_is_kept_as_a_feature(frame, read_frame, values):
    assert read_frame(frame.assign(extra=values)).numbers.shape[1] == 3


def test_sorted_sparse_integers_are_ambiguous(frame, read_frame):
    with pytest.raises(ValueError, match=r"'extra'.* could be an id .*`columns`"):
        read_frame(frame.assign(extra=ROWS**3))


def test_counter_is_found_in_a_compacted_table(frame, path, monkeypatch):
    monkeypatch.setattr(accumulator, "SLAB_CELLS", 16)
    frame.assign(extra=SHUFFLED).to_csv(path, index=False)
    assert read_labelled_table(path, ReadOptions(label="kind"), compact=True).numbers.shape[1] == 2


def test_metadata_columns_of_a_frame_are_excluded(frame):
    labels, options = frame.pop("kind"), {"batch_size": 5, "strategy": "margin"}
    with pytest.warns(UserWarning, match="left out: serial, seconds"):
        picks = select(frame.assign(serial=ROWS + 9, seconds=labels + 0.5), labels, **options)
    pd.testing.assert_frame_equal(picks, select(frame, labels, **options))


@pytest.mark.parametrize("placeholder", ["-", "None", "--", "–", "."])
@pytest.mark.parametrize("is_present", [ROWS % 4 == 0, ROWS % 4 > 0, ROWS > 250])
def test_placeholder_in_a_numeric_column_is_missing(frame, read_frame, placeholder, is_present):
    frame.insert(0, "depth", np.where(is_present, SHUFFLED % 9 / 2, np.nan))
    typed = frame.assign(depth=frame.depth.astype(object).fillna(placeholder))
    np.testing.assert_array_equal(
        encode_features(read_frame(typed)), encode_features(read_frame(frame))
    )


def test_unknown_word_in_a_numeric_column_is_refused(frame, read_frame):
    with pytest.raises(ValueError, match=r"line 3, column 4 \('depth'\): 'n.d.' is not a number"):
        read_frame(frame.assign(depth=np.where(ROWS % 4, "n.d.", (ROWS / 8).astype(str))))


def test_category_ignores_case_and_spacing_unless_it_is_a_short_code(frame, read_frame):
    typed = read_frame(frame.assign(site=["North", "north ", "SOUTH  sea", "south sea"] * 75))
    expected = read_frame(frame.assign(site=["north", "north", "south sea", "south sea"] * 75))
    np.testing.assert_array_equal(encode_features(typed), encode_features(expected))
    genotypes = frame.assign(gene=["AA", "Aa", "aa"] * 100)
    with pytest.raises(ValueError, match=r"'AA' and 'Aa' in column 4 .* could be one category"):
        read_frame(genotypes)
    assert encode_features(read_frame(genotypes, columns="gene")).shape[1] == 3


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (ROWS % 3 - 1, "the label -1 could be no label"),
        (np.where(ROWS % 3, ROWS % 2, -999), "the label -999 could be no label"),
        (np.where(ROWS % 3, "oak", "unknown"), "the label unknown could be no label"),
        (ROWS % 40 / 10, "continuous"),
        (ROWS * 7, "continuous"),
    ],
)
def test_study_and_select_refuse_the_same_labels(frame, tmp_path, labels, message):
    frame.assign(kind=labels).to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path / "table.csv", "kind")
    with pytest.raises(ValueError, match=message):
        select(frame[["u", "v"]], labels)


def test_ratings_and_a_declared_negative_class_are_classes(frame, tmp_path):
    frame.assign(kind=ROWS % 10 / 2 - 1).to_csv(tmp_path / "table.csv", index=False)
    assert load_data(tmp_path / "table.csv", "kind", unlabelled="").classes == 10
    assert Dataset.from_arrays(frame[["u"]], ROWS % 2 * 2 - 1).classes == 2
    with pytest.raises(ValueError, match="-1 means no label"):
        Dataset.from_arrays(frame[["u"]], ROWS % 3 - 1)


def read_texts(path, content):
    path.write_text(content)
    return read_labelled_table(path, ReadOptions(label="label", text="text"))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('"great,pos\nawful,neg\na 12 inch",\n', "quotation marks around lines 22 to 24"),
        ('"great,pos\nawful,neg\n', "line 22 has a quotation mark"),
        ("long, but good\n", "the label ' but good' on line 22"),
        ("long, but good,\n", "line 22 has 3 cells"),
        ("costs 1,000,\n", "line 22 has 3 cells"),
        ("long, but good,pos\n", "line 22 has 3 cells"),
        ("---,---\n", "line 22 could be markup"),
        ("=====,\n", "line 22 could be markup"),
        ("```\n", "line 22 could be a footer"),
        ("\nExported on Monday\n", "line 23 could be a footer"),
        (",\nSource: a survey,\n", "line 23, after the only empty line, could be a footer"),
        ("text,label\n", "line 22 could be the header again"),
    ],
)
def test_malformed_line_in_a_text_table_is_refused(path, lines, message):
    with pytest.raises(ValueError, match=message):
        read_texts(path, f"text,label\n{TEXT_ROWS}{lines}")


def test_markdown_rule_is_refused(path):
    with pytest.raises(ValueError, match="line 2 could be markup"):
        read_texts(path, "| text | label |\n|:---|---:|\n| good | pos |\n| bad | |\n")


@pytest.mark.parametrize(
    "rows",
    [TEXT_ROWS.replace(",\n", "\n"), TEXT_ROWS.replace("\n", ",\n"), TEXT_ROWS.replace(",", ", ")],
)
def test_consistent_style_in_a_text_table_is_accepted(tmp_path, rows):
    table = read_texts(tmp_path / "table.csv", f"text,label\n{rows}")
    assert table.texts == ["good film", "bad film", "fine", "poor"] * 5
    assert table.classes.codes.tolist() == [1, 0, -1, -1] * 5


def test_quoted_prose_of_several_lines_is_one_text(path):
    texts = ["Hi,\nwell, it broke\nagain\nThanks,\nAnn", "one, two\nthree, four", ":-)"] * 3
    assert (
        read_texts(path, pd.DataFrame({"text": texts, "label": "a"}).to_csv(index=False)).texts
        == texts
    )


@pytest.mark.parametrize(
    ("name", "distinct_count", "column_count"),
    [("site", 3, 1), ("site", 280, 0), ("sample_id", 3, 0)],
)
def test_text_is_a_category_unless_mostly_distinct_or_named_as_an_id(
    frame, read_frame, name, distinct_count, column_count
):
    table = read_frame(frame.assign(**{name: [f"s{row % distinct_count}x" for row in ROWS]}))
    assert table.categories.shape[1] == column_count
