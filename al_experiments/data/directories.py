"""Discovery of a data set's files in a directory, and of the split that each belongs to."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from al_experiments.data import cifar
from al_experiments.data.image_formats import read_idx, read_parquet

SPLIT_WORDS = {
    "train": "train", "training": "train", "test": "test", "testing": "test", "t10k": "test",
    "validation": "validation", "valid": "validation", "val": "validation", "dev": "validation",
}  # fmt: skip
SHARD = re.compile(r"(.*)-\d+-of-(\d{5})")
MAX_DEPTH = 4


def read_directory(directory: Path) -> Sequence[NDArray[np.number]] | None:
    """Search `directory`, and then its subdirectories down to `MAX_DEPTH`."""
    if not directory.is_dir():
        return None
    for depth in range(1, MAX_DEPTH + 1):
        data_sets: dict[Path, dict[str, list[Path]]] = {}
        for path in sorted(filter(Path.is_file, directory.glob("/".join(["[!.]*"] * depth)))):
            if split := _detect_split(path):
                is_in_split_directory = depth > 1 and _parse_split_name(path.parent.name) == split
                root = path.parent.parent if is_in_split_directory else path.parent
                data_sets.setdefault(root, {}).setdefault(split, []).append(path)
        if len(data_sets) > 1:
            raise ValueError(f"name one of its data sets: {', '.join(map(str, data_sets))}")
        for splits in data_sets.values():
            return _read_splits(splits)
    raise ValueError("it holds no CIFAR-10 batches, and no train and test Parquet or IDX files")


def _detect_split(path: Path) -> str | None:
    if cifar.is_batch(path.name):
        return "cifar"
    if path.suffix != ".parquet" and "idx" not in path.name:
        return None
    return _parse_split_name(path.name) or SPLIT_WORDS.get(
        path.parent.name.removeprefix("partial-")
    )


def _parse_split_name(name: str) -> str | None:
    """Match a prefix, or else a complete word: "unconstrained" does not match "train"."""
    if prefix := re.match("train|test", name):
        return prefix[0]
    splits = {SPLIT_WORDS.get(word) for word in re.findall("t10k|[a-z]+", name.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None


def _read_splits(splits: dict[str, list[Path]]) -> Sequence[NDArray[np.number]]:
    if "cifar" in splits:
        return cifar.read_batches({path.name: path.read_bytes() for path in splits["cifar"]})
    train = _read_split("train", splits.get("train", []))
    if "test" in splits or "validation" not in splits:
        test = _read_split("test", splits.get("test", []))
        if "validation" not in splits or (test[1] != -1).any():
            return [*train, *test]
    warnings.warn("there is no labelled test split, so the validation split is used", stacklevel=2)
    return [*train, *_read_split("validation", splits["validation"])]


def _read_split(split: str, files: Sequence[Path]) -> Sequence[NDArray[np.number]]:
    if shards := [path for path in files if path.suffix == ".parquet"]:
        _require_every_shard(shards)
        return read_parquet(shards)
    arrays = []
    for part in ("images", "labels"):
        # torchvision keeps each file both compressed and decompressed.
        paths = {path.name.removesuffix(".gz"): path for path in files if part in path.name}
        if len(paths) != 1:
            raise ValueError(f"expected one file of {split} {part}; found {len(paths)}")
        arrays.append(read_idx(*paths.values()))
    return arrays


def _require_every_shard(shards: Sequence[Path]) -> None:
    """Raise if a numbered shard is missing, or if the split has other files too."""
    sets = Counter(match.groups() for path in shards if (match := SHARD.match(path.stem)))
    for (name, count), actual in sets.items():
        if actual != int(count):
            raise ValueError(f"found {actual} of the {int(count)} shards of {name}")
        if actual < len(shards):
            other = next(path.name for path in shards if not path.name.startswith(f"{name}-0"))
            raise ValueError(f"{other} may be another split than {name}; move it elsewhere")
