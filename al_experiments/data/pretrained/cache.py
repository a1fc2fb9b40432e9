"""The feature cache on disk, keyed by digests of the model and of the content."""

import hashlib
import math
import os
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from al_experiments.runtime.hardware import get_cache_directory
from approx.backends.threads import map_in_threads, split_range

MIN_AGE_NS = 2 * 10**9
"""A more recently changed file could change again without a new timestamp."""
KEY_BATCH_SIZE, FILE_BATCH_SIZE, LOCK_TIMEOUT_SECONDS = 500, 512, 60
LIMIT_VARIABLE, DEFAULT_LIMIT_GIB = "EVIBALD_FEATURE_CACHE_GIB", 10
EVICTION_TARGET = 0.8
"""The fraction of the limit left after eviction, so that it does not recur at once."""


class KeyValueStore:
    """A key-value store of bytes. Each `put` is atomic, and processes may share a store."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute("CREATE TABLE IF NOT EXISTS items (key BLOB PRIMARY KEY, value BLOB)")

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        values: dict[bytes, bytes] = {}
        for part in (keys[block] for block in split_range(len(keys), KEY_BATCH_SIZE)):
            query = f"SELECT key, value FROM items WHERE key IN ({','.join('?' * len(part))})"
            values.update(self._connection.execute(query, part))
        return values

    def put(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        with self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO items VALUES (?, ?)", items)

    def evict_oldest(self, fraction: float) -> None:
        """Delete that `fraction` of the items, and return their space to the file system."""
        with self._connection:
            (count,) = self._connection.execute("SELECT count(*) FROM items").fetchone()
            oldest = "SELECT rowid FROM items ORDER BY rowid LIMIT ?"
            query = f"DELETE FROM items WHERE rowid IN ({oldest})"
            self._connection.execute(query, [math.ceil(fraction * count)])
        self._connection.execute("VACUUM")


def evict_to_limit() -> None:
    """Shrink a cache over its size limit, starting with the least recently used model.

    Rows are deleted and files stay, since another process may have a store open.
    """
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GIB)
    if not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text):
        raise ValueError(f"{LIMIT_VARIABLE} is {text!r}; expected a number of GiB, such as 10")
    limit = float(text) * 2**30
    stats = {path: path.stat() for path in (get_cache_directory() / "features").glob("*.sqlite")}
    if (total := sum(stat.st_size for stat in stats.values())) <= limit:
        return
    for path, stat in sorted(stats.items(), key=lambda item: item[1].st_mtime_ns):
        if (excess := total - EVICTION_TARGET * limit) > 0 and stat.st_size:
            with open_store(path.stem) as store:
                store.evict_oldest(min(1, excess / stat.st_size))
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
            total -= stat.st_size - path.stat().st_size


@contextmanager
def open_store(name: str) -> Iterator[KeyValueStore]:
    directory = get_cache_directory() / "features"
    advice = "or set EVIBALD_DATA_DIR to another directory"
    try:
        # Features can reveal private data.
        directory.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"cannot create the cache directory ({error}); make it writable, {advice}"
        ) from error
    path = directory / f"{name}.sqlite"
    try:
        with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS)) as connection:
            yield KeyValueStore(connection)
        # The modification time records the last use.
        path.touch()
    except sqlite3.Error as error:
        raise OSError(f"the cache {path} failed ({error}); delete it, {advice}") from error


def compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def compute_file_digests(paths: Sequence[str]) -> list[bytes]:
    """Hash the files' content, reading only those with a new path, size or timestamp."""
    cutoff, stamps, is_cacheable = time.time_ns() - MIN_AGE_NS, [], []
    for path in paths:
        stat = os.stat(path)  # noqa: PTH116 - a Path would take most of the time
        stamp = path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        stamps.append(compute_digest(ascii(stamp).encode()))
        is_cacheable.append(stat.st_ctime_ns < cutoff)
    with open_store("files") as store:
        cached = store.get(stamps)
        new = [row for row, stamp in enumerate(stamps) if stamp not in cached]
        for rows in (new[block] for block in split_range(len(new), FILE_BATCH_SIZE)):
            digests = map_in_threads(_read_digest, (paths[row] for row in rows))
            cached.update(zip((stamps[row] for row in rows), digests, strict=True))
            store.put((stamps[row], cached[stamps[row]]) for row in rows if is_cacheable[row])
    return [cached[stamp] for stamp in stamps]


def _read_digest(path: str) -> bytes:
    with Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
