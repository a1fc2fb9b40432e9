"""Format detection by file content. A new format needs one function and one table entry."""

import codecs
import re
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import BinaryIO

import pyarrow as pa
lazy from safetensors import SafetensorError

from analysis.files.reading import arrays, columnar, text
from analysis.files.reading.table import ReadOptions, Table

STANDARD_INPUT = "-"
MAX_UNPACKED_BYTES = 32 << 30
# Each pattern is matched at the start of the file's signature.
COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY": "bz2", rb"\(\xb5/": "zstd", rb'\x04"M': "lz4"}
ARRAYS: dict[bytes, Callable[[Path, ExitStack], arrays.Arrays]] = {
    rb"\x93NUMPY": arrays.load_npy,
    rb"PK\x03\x04.*data\.pkl|\x80[\x02-\x05](?!.\0{5}\{)": arrays.load_torch,
    rb"PK\x03\x04.*\.npy": arrays.load_npz,
    rb"...\0{5}\{": arrays.load_safetensors,
}
# Each reader is listed with the `FORMAT_OPTIONS` that it uses.
TABLES: dict[bytes, tuple[Callable[[Path, ReadOptions, ExitStack], Table], str]] = {
    rb"PAR1(?![ -~\t]{2})": (columnar.open_parquet, ""),
    rb"ARROW1\0": (columnar.open_feather, ""),
    rb"PK\x03\x04.*xl/workbook\.xml": (text.open_workbook, "header comments decimal sheet"),
    rb'(\xef\xbb\xbf)?([`#/][^\n]*\n)*\s*\{\s*"': (columnar.open_json_lines, "encoding"),
}
DELIMITED_TEXT = (text.open_text, "header comments quotes decimal encoding")
FORMAT_OPTIONS = ("header", "comments", "quotes", "decimal", "encoding", "sheet")
UNSUPPORTED = {
    rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"': "one JSON array; save it as JSON Lines",
    rb"PK\x03\x04(?!.*xl/workbook\.xml)": "a zip file of another kind; unpack it, or export CSV",
    rb"\xd0\xcf\x11\xe0": "an .xls or a password-protected Excel file; save it as plain .xlsx",
    rb"\xfd7zXZ|7z\xbc\xaf|Rar!\x1a": "an xz, 7z or RAR archive; unpack it",
    rb"\x89HDF|SQLite format|MATLAB \d": "an HDF5, SQLite or MATLAB file; export it as CSV",
    rb"\$FL[23]@|<stata_dta>|(RDX\d\n)?X\n\0": "an SPSS, Stata or R file; export it as CSV",
    rb"%PDF-|\x89PNG|\xff\xd8\xff": "a PDF, PNG or JPEG file, and not a table",
}


@contextmanager
def open_table(source: str | Path, options: ReadOptions) -> Iterator[Table]:
    """Open a file, a directory of Parquet parts, or standard input for `-`."""
    try:
        codecs.lookup(options.encoding)
    except LookupError as error:
        raise ValueError(f"{error}; try utf-8, utf-16 or cp1252") from error
    with ExitStack() as cleanup:
        try:
            path = get_seekable_path(source, cleanup)
            if codec := _match_format(COMPRESSIONS, path) or {".br": "brotli"}.get(path.suffix):
                path = _spool_stream(pa.input_stream(str(path), codec), cleanup)
            loaded = load_arrays(path, cleanup)
            if loaded is None and (description := _match_format(UNSUPPORTED, path)):
                raise ValueError(f"it is {description}")
            open_format, used = _match_format(TABLES, path) or DELIMITED_TEXT
            for name in FORMAT_OPTIONS:
                is_used = loaded is None and name in used.split()
                if not is_used and getattr(options, name) != getattr(ReadOptions, name):
                    raise ValueError(
                        f"`{name}` does not apply to a file of this format; "
                        f"got {getattr(options, name)!r}"
                    )
            if loaded is None:
                yield open_format(path, options, cleanup)
            else:
                yield arrays.build_array_table(loaded, options)
        except UnicodeError as error:
            advice = "save it as UTF-8, or pass its encoding, such as `encoding='cp1252'`"
            raise ValueError(f"it is not {options.encoding} text; {advice}") from error
        except (pa.ArrowException, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"it is damaged or cut short ({error})") from error


def load_arrays(path: Path, cleanup: ExitStack) -> arrays.Arrays | None:
    """Return the file's arrays by name, or None if it is not an array file."""
    load = _match_format(ARRAYS, path)
    try:
        return load(path, cleanup) if load else None
    except (ValueError, EOFError, RuntimeError, UnpicklingError, SafetensorError) as error:
        raise ValueError("it is damaged, cut short or holds pickled objects") from error


def get_seekable_path(source: str | Path, cleanup: ExitStack) -> Path:
    """Return the path of `source`, after copying a pipe to a temporary file."""
    if source == STANDARD_INPUT:
        return _spool_stream(sys.stdin.buffer, cleanup)
    path = Path(source)
    return path if path.is_file() or path.is_dir() else _spool_stream(path.open("rb"), cleanup)


def _read_signature(path: Path) -> bytes:
    """Return the first bytes or, for a zip file, its magic number and its member names."""
    if path.is_dir():
        return b"PAR1"
    with path.open("rb") as stream:
        head = stream.read(256)
        members = zipfile.ZipFile(stream).infolist() if head.startswith(b"PK\x03\x04") else []
    _check_unpacked_size(sum(member.file_size for member in members if member.compress_type))
    return head[:4] + " ".join(member.filename for member in members).encode() if members else head


def _match_format[T](formats: dict[bytes, T], path: Path) -> T | None:
    signature = _read_signature(path)
    return next((x for pattern, x in formats.items() if re.match(pattern, signature, re.S)), None)


def _spool_stream(stream: BinaryIO, cleanup: ExitStack) -> Path:
    copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "input"
    with stream, copy.open("wb") as target:
        while block := stream.read(1 << 20):
            target.write(block)
            _check_unpacked_size(target.tell() * isinstance(stream, pa.NativeFile))
    return copy


def _check_unpacked_size(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB")
