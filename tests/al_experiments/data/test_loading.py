import gzip
import http.server
import io
import pickle
import tarfile
import threading
from hashlib import sha256

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from al_experiments import Dataset, load_data
from al_experiments.data import cifar
from al_experiments.data.datasets import create_test_mask
from al_experiments.data.scaling import prepare_data

# Black images, but for green 200 + i at row 2, column 5; ten to train on and two to test.
IMAGES = np.zeros((12, 32, 32, 3), np.uint8)
IMAGES[:, 2, 5, 1] = 200 + np.arange(12)
LABELS = np.arange(12) % 10
PLANES = IMAGES.transpose(0, 3, 1, 2).reshape(12, -1)
BATCHES = dict(zip(cifar.BATCHES, np.arange(12).reshape(6, 2), strict=True))
SPLITS = {"train": slice(10), "test": slice(10, 12)}


def write_binary_batches(root):
    (root / "cifar-10-batches-bin").mkdir()
    for name, rows in BATCHES.items():
        records = np.column_stack([LABELS[rows], PLANES[rows]]).astype(np.uint8)
        records.tofile(root / "cifar-10-batches-bin" / f"{name}.bin")
    return root


def write_archive(root):
    with tarfile.open(root / "cifar.tar.gz", "w:gz") as packed:
        packed.add(write_binary_batches(root) / "cifar-10-batches-bin", "cifar-10-batches-bin")
    return root / "cifar.tar.gz"


def write_pickled_batches(root):
    for protocol, (name, rows) in zip((2, 2, 3, 4, 5, 5), BATCHES.items(), strict=True):
        batch = {b"data": PLANES[rows], b"labels": LABELS[rows].tolist(), b"batch_label": b"x"}
        (root / name).write_bytes(pickle.dumps(batch, protocol))
    return root


def write_images(path, images, labels):
    def encode_png(image):
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "png")
        return {"bytes": buffer.getvalue(), "path": "a.png"}

    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(
        pa.table({"img": list(map(encode_png, images)), "label": labels}), path
    )


def write_parquet_splits(root, names=("train-00000-of-00001", "test-00000-of-00001")):
    for name, rows in zip(names, SPLITS.values(), strict=True):
        write_images(root / f"{name}.parquet", IMAGES[rows], LABELS[rows])
    return root


def write_idx_files(root):
    for prefix, rows in zip(("train", "t10k"), SPLITS.values(), strict=True):
        for part, array in (("images-idx3", IMAGES[rows]), ("labels-idx1", LABELS[rows])):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (root / f"{prefix}-{part}-ubyte.gz").write_bytes(
                gzip.compress(head + array.astype("u1").tobytes())
            )
    return root


def write_npz(root):
    np.savez(
        root / "a.npz",
        X_train=IMAGES[:10],
        y_train=LABELS[:10, None],
        X_test=IMAGES[10:],
        y_test=LABELS[10:],
    )
    return root / "a.npz"


@pytest.mark.parametrize(
    "write",
    [
        write_binary_batches,
        write_archive,
        write_pickled_batches,
        write_parquet_splits,
        write_idx_files,
        write_npz,
    ],
)
def test_load_data_gives_equal_content_for_every_format(tmp_path, write):
    data = load_data(write(tmp_path))
    assert data.train_inputs[0, 1, 2, 5] == data.train_inputs[0].sum() == 200
    expected = Dataset.from_arrays(IMAGES[:10], LABELS[:10], IMAGES[10:], LABELS[10:])
    assert data.describe_content()["sha256"] == expected.describe_content()["sha256"]


@pytest.mark.parametrize(
    "write", [write_binary_batches, write_pickled_batches, write_parquet_splits, write_idx_files]
)
def test_load_data_rejects_a_truncated_or_missing_file(tmp_path, write):
    damaged = min(path for path in write(tmp_path).rglob("*") if path.is_file())
    damaged.write_bytes(damaged.read_bytes()[:-20])
    with pytest.raises(ValueError, match=tmp_path.name):
        load_data(tmp_path)
    damaged.unlink()
    with pytest.raises(ValueError, match=r"missing|found 0"):
        load_data(tmp_path)


def test_load_data_does_not_execute_pickles(tmp_path):
    marker = tmp_path / "ran"
    (write_pickled_batches(tmp_path) / "test_batch").write_bytes(
        b"cbuiltins\nopen\n(V%b\nVw\ntR." % bytes(marker)
    )
    with pytest.raises(ValueError, match=r"builtins\.open, which is not allowed"):
        load_data(tmp_path)
    assert not marker.exists()
    np.savez(tmp_path / "a.npz", x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(ValueError, match="pickled objects"):
        load_data(tmp_path / "a.npz")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("EVIBALD_DATA_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.replies.pop(0))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def test_download_verifies_the_checksum_and_caches(tmp_path, server, monkeypatch):
    content = write_archive(tmp_path).read_bytes()
    server.replies = [b"<html>Sign in</html>", content[: len(content) // 2], content]
    monkeypatch.setattr(cifar, "URL", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
    monkeypatch.setattr(cifar, "SHA256", sha256(content).hexdigest())
    for _ in range(2):
        with pytest.raises(ValueError, match=r"checksum; nothing was cached.*`data`"):
            load_data("cifar10")
        assert not list((tmp_path / "cache").iterdir())
    for _ in range(2):
        assert len(load_data("cifar10").train_labels) == 10
    assert not server.replies


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1, 2], [np.nan, 1]], [0, 1], "sample 1 holds a NaN"),
        (np.eye(2), [0, np.nan], "sample 1 has no integer label"),
        (np.eye(2), ["a", None], "sample 1 has no label"),
        (np.eye(2), ["cat", "Cat"], "only in case"),
        (np.eye(2), ["cat", ""], "has no label"),
        (np.eye(2), pd.Series(["a", None], dtype="string"), "sample 1 has no label"),
        (np.eye(2), np.ma.masked_equal([0, 9], 9), "sample 1 has no label"),
        (np.eye(4), [-1, 0, 1, 2], "-1 means no label"),
        (pd.DataFrame({"a": [1, None], "b": 2}, dtype="Int64"), [0, 1], "sample 1 holds a NaN"),
        (pd.DataFrame(np.eye(2)), pd.Series([0, 1], [1, 0]), "index in another order"),
        (pd.DataFrame(np.eye(2), [3, 4]), pd.Series([0, 1], [5, 6]), "different indexes"),
        (np.eye(2), np.eye(2), "one label each"),
        (np.eye(4), [1] * 4, "classes; got 1"),
    ],
)
def test_from_arrays_rejects_invalid_input(x, y, message):
    with pytest.raises(ValueError, match=message):
        Dataset.from_arrays(x, y)


def test_standardisation_uses_only_pool_statistics(rng):
    images = rng.normal([1e9, 5, 0], [1, 20, 0], (50, 6, 6, 3))
    prepared = prepare_data(
        Dataset.from_arrays(images, np.arange(50) % 2, images * 9, np.zeros(50)), 10, "float32"
    )
    channels = prepared.pool.reshape(40, 3, -1)
    np.testing.assert_allclose(channels.mean(axis=(0, 2)), 0, atol=1e-6)
    np.testing.assert_allclose(channels.std(axis=(0, 2)), [1, 1, 0], atol=1e-6)
    assert len(prepared.held_out) == 10


@pytest.mark.filterwarnings("ignore:there is no labelled test")
@pytest.mark.parametrize(
    "names",
    [
        ("train", "test-unconstrained"),
        ("default/train/0000", "default/test/0000"),
        ("data/train-00000-of-00001", "data/validation-00000-of-00001"),
        ("latest-train", "pretrained-test"),
    ],
)
def test_split_names_match_complete_words(tmp_path, names):
    data = load_data(write_parquet_splits(tmp_path, names))
    assert (len(data.train_labels), len(data.test_labels)) == (10, 2)


def test_unlabelled_test_split_is_rejected_or_replaced_by_validation(tmp_path):
    write_images(
        write_parquet_splits(tmp_path) / "test-00000-of-00001.parquet", IMAGES[:3], [-1] * 3
    )
    with pytest.raises(ValueError, match="labelled -1"):
        load_data(tmp_path)
    with pytest.raises(ValueError, match="no test label, such as unknown"):
        Dataset.from_arrays(np.eye(2), ["a", "b"], np.eye(2), ["unknown"] * 2)
    write_images(tmp_path / "validation.parquet", IMAGES[:4], LABELS[:4])
    with pytest.warns(UserWarning, match="validation split is used"):
        assert load_data(tmp_path).test_labels.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (np.array([[0, 257, 300, 65535]], np.uint16), [0, 1, 300 / 257, 255]),
        (np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8), [0, 128]),
    ],
)
def test_parquet_images_keep_16_bit_depth_and_transparency(tmp_path, pixels, expected):
    for split in SPLITS:
        write_images(tmp_path / f"{split}.parquet", [pixels] * 2, [0, 1])
    assert load_data(tmp_path).train_inputs[0, 0, 0] == pytest.approx(expected)


def test_from_arrays_aligns_frames_by_index_and_column():
    x = pd.DataFrame({"a": [1, 2, 3], "b": 0}, list("uvw"))
    y = pd.Series([0, 0, 1], x.index)
    data = Dataset.from_arrays(x, y[::-1], x[["b", "a"]], y)
    assert data.train_labels.tolist() == [0, 0, 1]
    assert data.test_inputs.tolist() == data.train_inputs.tolist()


def test_table_encoding_is_fitted_without_test_rows(tmp_path):
    is_test = create_test_mask(40)
    size = np.where(is_test, 1000.5, 1.5 + np.arange(40) % 2)
    size[[is_test.argmax(), is_test.argmin()]] = np.nan
    colour = np.where(is_test, "unseen", np.where(np.arange(40) % 3, "red", "blue"))
    pd.DataFrame({"size": size, "colour": colour, "y": [0, 1] * 20}).to_csv(
        tmp_path / "a.csv", index=False
    )
    with pytest.warns(UserWarning, match="categories of colour; filled and marked 2 missing"):
        data = load_data(tmp_path / "a.csv", "y")
    assert data.test_inputs[0].tolist() == [np.nanmedian(size[~is_test]), 1, 0, 0]
