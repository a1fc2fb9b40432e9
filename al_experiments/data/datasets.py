"""A validated labelled data set, with the same layout for every source format."""

import hashlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from al_experiments.data.arrays import align_rows, check_inputs, require_rows
from analysis.files.labels import MAYBE_UNLABELLED, UNLABELLED, find_classes
from analysis.studies.stored import DataDescription
from approx.backends.conversion import copy_to_host

MAX_CLASSES = 100_000
TEST_FRACTION = 0.3


@dataclass(frozen=True, eq=False)
class Dataset:
    """Inputs are (samples, features) or (samples, channels, height, width); labels count from 0.

    Build one with `from_arrays`.
    """

    name: str
    train_inputs: NDArray[np.number]
    train_labels: NDArray[np.int64]
    test_inputs: NDArray[np.number]
    test_labels: NDArray[np.int64]
    classes: int

    @classmethod
    def from_arrays(
        cls,
        x_train: ArrayLike,
        y_train: ArrayLike,
        x_test: ArrayLike | None = None,
        y_test: ArrayLike | None = None,
        *,
        name: str = "arrays",
    ) -> Self:
        """Validate arrays, tensors or DataFrames, and build a data set from them.

        Parameters
        ----------
        x_train, y_train
            A table or images, and a label for each sample: numbers or text.
        x_test, y_test
            The test set. By default a fixed 30% of the samples is held out.
        name
            The name in the study's manifest.

        Returns
        -------
        Dataset
            With the labels encoded as integers from 0.

        Examples
        --------
        >>> data = Dataset.from_arrays(np.eye(10), ["cat", "dog"] * 5)
        >>> data.classes, len(data.train_labels), len(data.test_labels)
        (2, 7, 3)
        """
        inputs, labels = _validate_split(x_train, y_train, "train")
        if x_test is None and y_test is None:
            held_out = create_test_mask(len(labels))
            test_inputs, test_labels = inputs[held_out], labels[held_out]
            inputs, labels = inputs[~held_out], labels[~held_out]
        elif x_test is None or y_test is None:
            missing = "x_test" if x_test is None else "y_test"
            raise ValueError(f"{missing} is None; a test set needs both x_test and y_test")
        else:
            test_inputs, test_labels = _validate_split(
                _align_columns(x_train, x_test), y_test, "test"
            )
            _require_labelled_test(labels, test_labels)
        if inputs.shape[1:] != test_inputs.shape[1:]:
            shapes = f"{inputs.shape[1:]} and {test_inputs.shape[1:]}"
            raise ValueError(f"train and test samples differ in shape: {shapes}")
        codes, test_codes = _encode_classes(labels, test_labels)
        classes = 1 + int(np.concatenate([codes, test_codes]).max())
        if not (2 <= classes <= MAX_CLASSES and len(labels)):
            raise ValueError(f"a study needs 2 to {MAX_CLASSES:,} classes; got {classes}")
        if x_test is not None and not np.isin(test_codes, codes).any():
            raise ValueError(f"no test label, such as {test_labels[0]}, is among the train labels")
        return cls(name, inputs, codes, test_inputs, test_codes, classes)

    def describe_content(self) -> DataDescription:
        """Return the name, sizes and a checksum that is independent of the file format."""
        digest = hashlib.sha256()
        for array in (self.train_inputs, self.train_labels, self.test_inputs, self.test_labels):
            digest.update(f"{array.dtype.str}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return {
            "name": self.name,
            "sha256": digest.hexdigest(),
            "train": len(self.train_labels),
            "test": len(self.test_labels),
            "shape": list(self.train_inputs.shape[1:]),
            "classes": self.classes,
        }


def create_test_mask(count: int) -> NDArray[np.bool_]:
    """Return the mask of the test rows, for data without a test set."""
    return np.random.default_rng(0).permutation(count) < TEST_FRACTION * count


def _validate_split(x: ArrayLike, y: ArrayLike, split: str) -> tuple[NDArray[Any], NDArray[Any]]:
    row_name = f"{split} sample"
    inputs = check_inputs(x, row_name)
    labels = np.asarray(copy_to_host(align_rows(x, y, f"{split} features and labels")))
    if labels.shape not in ((len(inputs),), (len(inputs), 1)):
        raise ValueError(
            f"the {len(inputs)} {row_name}s need one label each; got shape {labels.shape}"
        )
    labels = labels.ravel()
    if isinstance(y, np.ma.MaskedArray):
        require_rows(~np.ma.getmaskarray(y).ravel(), row_name, "has no label")
    if labels.dtype.kind == "O":
        require_rows(pd.notna(labels), row_name, "has no label")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f":
        is_integer = np.isfinite(labels) & (labels == labels.round())
        require_rows(is_integer, row_name, "has no integer label")
    return inputs, labels.astype(str) if labels.dtype.kind == "S" else labels


def _align_columns(x_train: ArrayLike, x_test: ArrayLike) -> ArrayLike:
    if not (isinstance(x_train, pd.DataFrame) and isinstance(x_test, pd.DataFrame)):
        return x_test
    if unmatched := x_train.columns.symmetric_difference(x_test.columns, sort=False).tolist():
        raise ValueError(
            f"the column {unmatched[0]!r} is in only one of the train and test features; "
            "expected the same columns in both"
        )
    return x_test if x_test.columns.equals(x_train.columns) else x_test[x_train.columns]


def _encode_classes(train: NDArray[Any], test: NDArray[Any]) -> list[NDArray[np.int64]]:
    """Encode the labels as integers from 0, with the rules for a table's labels."""
    if (train.dtype.kind == "U") != (test.dtype.kind == "U"):
        raise ValueError(
            "train and test labels must both be text, or both be numbers; got the dtypes "
            f"{train.dtype} and {test.dtype}"
        )
    spellings, positions = np.unique(np.concatenate([train, test]), return_inverse=True)
    is_signed = spellings.dtype.kind in "if" and len(spellings) > 2
    if is_signed and spellings[1] >= 0 and MAYBE_UNLABELLED.fullmatch(f"{spellings[0]:g}"):
        raise ValueError(
            f"beside non-negative classes, {spellings[0]:g} means no label; remove those rows, "
            "or renumber the classes from 0"
        )
    classes = find_classes(spellings, unlabelled=["nan", "<NA>"]).codes
    codes = np.split(classes[positions], [len(train)])
    for split, split_codes in zip(("train", "test"), codes, strict=True):
        require_rows(split_codes != UNLABELLED, f"{split} sample", "has no label")
    return np.split(pd.factorize(classes)[0][positions].astype(np.int64), [len(train)])


def _require_labelled_test(train: NDArray[Any], test: NDArray[Any]) -> None:
    """Raise if test labels are −1, with which benchmarks withhold them."""
    is_unlabelled = test == -1
    if is_unlabelled.any() and ((is_unlabelled.all() and len(test) > 1) or -1 not in train):
        raise ValueError(
            f"test sample {is_unlabelled.argmax()} is labelled -1, which means no label"
        )
