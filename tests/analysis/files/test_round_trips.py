"""A random table in a common dialect is either read exactly or refused."""

import csv
import io

import numpy as np
import pandas as pd
import pyarrow as pa

from analysis.remainder.scoring import Source, score_file

TABLE_COUNT = 1500
NAMES = [
    "cat",
    "dog",
    "en",
    "de",
    "sea lion",
    "größe",
    "p(x)",
    "a,b",
    "a;b",
    'say "x"',
    "class_3",
    "名",
]
AMBIGUOUS_NAMES = ["id", "index", "label", "total", "y", "NA", "mean_free_path"]
AMBIGUOUS_IDS = [
    "# 2",
    "#7",
    "007",
    "1e5",
    "NA",
    "a,b",
    "a;b",
    'x "q',
    " z",
    "two\nlines",
    "=1+1",
    "-3",
]
AMBIGUOUS_IDS += ["mean-shift.png", "Total recall", "a b", "[1]", "名前", "1.5.2", "a|b"]


def generate_table(rng, is_ambiguous):
    rows, classes = rng.choice([2, 3, 6, 40]), rng.integers(2, 7)
    values = rng.lognormal(0, 2, (rows, classes)).round(rng.choice([4, 6, 12])) + 0.0625
    if is_ambiguous and rng.random() < 0.3:
        values = np.ceil(values * 5).astype(int)
    names = rng.choice(
        NAMES + AMBIGUOUS_NAMES * (is_ambiguous and values.dtype == float), classes, False
    )
    ids = [f"photo{row}.png" for row in range(rows)]
    if is_ambiguous:
        for row in rng.choice(rows, rows // 3 + (rows == 2), False):
            ids[row] = rng.choice(AMBIGUOUS_IDS)
    return pd.DataFrame(values, ids, names if rng.random() < 0.8 else None)


def write_with_pandas(rng, frame):
    separator, decimal = [(",", "."), (";", ","), (";", "."), ("\t", "."), ("|", "."), ("\t", ",")][
        rng.integers(6)
    ]
    index = rng.choice(["ids", "counted", "none"])
    has_header = index == "counted" or rng.random() < 0.7
    shown = frame.reset_index(drop=True) if index == "counted" else frame
    text = shown.to_csv(
        sep=separator,
        decimal=decimal,
        header=has_header,
        index=index != "none",
        index_label=rng.choice(["", "id", "sample_id"]) or None,
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL]).item(),
        lineterminator=rng.choice(["\n", "\r\n"]),
    )
    return text, [] if index == "none" else list(map(str, shown.index))


def write_with_numpy(rng, frame):
    delimiter, stream = rng.choice([" ", ",", "\t", ", "]), io.StringIO()
    header = delimiter.join(f"c{k}" for k in range(frame.shape[1])) * (rng.random() < 0.5)
    layout = {"delimiter": delimiter, "header": header, "comments": rng.choice(["# ", ""])}
    np.savetxt(stream, frame, rng.choice(["%.18e", "%.17g", "%26.17g"]), **layout)
    return stream.getvalue(), []


def write_with_csv(rng, frame):
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC]).item()
    writer = csv.writer(
        stream := io.StringIO(), rng.choice(["excel", "excel-tab", "unix"]), quoting=quoting
    )
    is_last = rng.random() < 0.3
    for key, *row in [("name", *map(str, frame.columns)), *frame.itertuples()]:
        writer.writerow([*row, key] if is_last else [key, *row])
    return stream.getvalue(), list(frame.index)


def check_round_trip(path, seed):
    rng = np.random.default_rng(seed)
    frame = generate_table(rng, is_ambiguous := seed % 2 == 1)
    text, ids = rng.choice(
        [write_with_pandas, write_with_pandas, write_with_numpy, write_with_csv]
    )(rng, frame)
    path.write_bytes(text.encode())
    try:
        blocks = [scored.block for scored in score_file(Source(path))]
    except ValueError:
        # A header of 0, 1, 2 can never be told from a row.
        return (
            "allowed error"
            if is_ambiguous or isinstance(frame.columns, pd.RangeIndex)
            else "unexpected error"
        )
    texts = pa.concat_tables(block.texts for block in blocks)
    assert (
        np.concatenate([block.values for block in blocks]).tolist() == frame.to_numpy().tolist()
    ), text
    assert [column.to_pylist() for column in texts.columns] == [ids] * bool(ids), text
    return "read"


def test_random_table_is_read_exactly_or_refused(tmp_path):
    outcomes = pd.Series(
        [check_round_trip(tmp_path / "table", seed) for seed in range(TABLE_COUNT)]
    )
    assert (outcomes == "unexpected error").sum() == 0
    assert (outcomes == "read").mean() > 0.85
