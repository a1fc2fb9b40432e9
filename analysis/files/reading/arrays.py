"""Loaders for `.npy`, `.npz`, `.pt` and safetensors files that never execute code."""

import math
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
lazy import safetensors.torch
lazy import torch

from analysis.files.reading.columnar import build_table
from analysis.files.reading.columns import match_names
from analysis.files.reading.table import ReadOptions, Table, get_block_length
from approx.backends.conversion import copy_to_host
from approx.backends.threads import split_range

type Arrays = Mapping[str, Callable[[], np.ndarray | torch.Tensor]]
"""Getters by name. Each call maps the file again, since mapped pages count as used memory."""


def load_npy(path: Path, _cleanup: ExitStack) -> Arrays:
    np.load(path, mmap_mode="r", allow_pickle=False)
    return {"": partial(np.load, path, mmap_mode="r")}


def load_npz(path: Path, cleanup: ExitStack) -> Arrays:
    directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    with zipfile.ZipFile(path) as archive:
        archive.extractall(directory)
    return {part.stem: load_npy(part, cleanup)[""] for part in sorted(directory.rglob("*.npy"))}


def load_torch(path: Path, _cleanup: ExitStack) -> Arrays:
    content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    named = content if isinstance(content, dict) else {"": content}
    lists = {
        str(k): np.array(v).view
        for k, v in named.items()
        if isinstance(v, list) and all(map(np.isscalar, v))
    }
    return lists | {str(k): v.detach().to_dense for k, v in named.items() if torch.is_tensor(v)}


def load_safetensors(path: Path, _cleanup: ExitStack) -> Arrays:
    return {name: tensor.detach for name, tensor in safetensors.torch.load_file(path).items()}


def build_array_table(arrays: Arrays, options: ReadOptions) -> Table:
    """Build a table of the only matrix, or the one in `columns`, with 1-D arrays as ids."""
    shapes = {name: tuple(array().shape) for name, array in arrays.items()}
    named = [name for item in options.columns for name in match_names(item, list(arrays))]
    candidates = named or [x for x in arrays if len(shapes[x]) == 2] or list(arrays)
    if len(candidates) != 1:
        raise ValueError(f"name the array to read with `columns`; it holds {shapes}")
    selected = candidates[0]
    shape, dtype = shapes[selected], copy_to_host(arrays[selected]()[None][:0]).dtype
    if len(shape) not in (1, 2) or dtype.kind not in "biuf":
        raise ValueError(f"expected real numbers of (samples, classes); got {dtype} of {shape}")
    id_arrays = [name for name in arrays if shapes[name] == shape[:-1] != ()]
    requested = (*options.ids, *options.columns, options.label or "")
    is_split = any(name[:1].isdigit() and name not in arrays for name in requested)

    def read_batch(rows: slice) -> pa.RecordBatch:
        values = copy_to_host(arrays[selected]().reshape(-1, shape[-1])[rows])
        values = np.array(values, np.float32 if dtype == np.float32 else np.float64, order="C")
        vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), shape[-1])
        columns, names = ([*values.T], [""] * shape[-1]) if is_split else ([vectors], [selected])
        ids = [pa.array(arrays[name]()[rows].tolist()) for name in id_arrays]
        return pa.record_batch(columns + ids, names + id_arrays)

    parts = split_range(math.prod(shape[:-1]), get_block_length(shape[-1]))
    return build_table(map(read_batch, parts), is_array=True)
