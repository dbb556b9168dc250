"""A part is an immutable folder of one stream, with a table of records, their rows, and checksums."""

import json
import math
import os
import shutil
import zlib
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from pathlib import Path

import numpy as np

from tssl._core.errors import TsslError
from tssl._core.limits import is_on_network
from tssl._core.text import some
from tssl.cache import arrays
from tssl.cache.records import COLUMNS, INCOMING, Record
from tssl.cache.streams import Stream

SUSPECT = ".suspect"


class DamageError(TsslError):
    """Stored rows are not what was written."""


@lru_cache
def _multipliers(count: int) -> np.ndarray:
    return np.array([zlib.crc32(str(index).encode()) | 1 for index in range(count)], np.uint32)


def row_checks(rows: np.ndarray) -> np.ndarray:
    """Return [row, entry] uint32 checksums of [row, entry, ...]. They are cheap enough for every read."""
    data = rows.reshape(*rows.shape[:2], math.prod(rows.shape[2:])).view(np.uint8)
    words = data.view("<u4") if data.shape[-1] % 4 == 0 else data.view("<u2").astype(np.uint32)
    return np.einsum("...d,d->...", words, _multipliers(words.shape[-1])) + np.uint32(1)


def table_checksum(folder: Path) -> str:
    """Return the checksum of a part's table, with which the part's name ends."""
    return f"{zlib.crc32((folder / 'zarr.json').read_bytes()):08x}"


class Part:
    def __init__(self, cache: Path, stream: Stream, name: str) -> None:
        self.cache, self.stream, self.name, self.folder = cache, stream, name, cache / stream.folder / name
        self._rows = {
            stream.name: (stream.shape, stream.dtype),
            "checks": (stream.shape[:1], "<u4"),
            "seconds": ((), "<f8"),
        }
        self._chunks = {
            array: arrays.chunk_path(self.folder / array, 1 + len(shape))
            for array, (shape, _) in self._rows.items()
        }
        self.records: list[Record] = []
        self.rows = 0
        self.table_sound = False  # a damaged table leaves `records` empty
        with suppress(FileNotFoundError):
            stored = (self.folder / "zarr.json").read_bytes()
            if name.endswith(f"{zlib.crc32(stored):08x}"):
                table = {"loss": repeat("")} | json.loads(stored)["attributes"]  # format 1 has none
                rows = zip(*(table[column] for column in COLUMNS), repeat(name), strict=False)
                self.records, self.rows = list(map(tuple.__new__, repeat(Record), rows)), sum(table["frames"])
                self.table_sound = True

    def _row_bytes(self, array: str) -> int:
        shape, dtype = self._rows[array]
        return math.prod(shape) * np.dtype(dtype).itemsize

    @property
    def size(self) -> int:
        return self.rows * sum(map(self._row_bytes, self._rows))

    def is_whole(self) -> bool:
        """Return whether the table is sound and every array has its full size. No array is read."""
        try:
            return self.table_sound and all(
                self._chunks[array].stat().st_size == self.rows * self._row_bytes(array)
                for array in self._rows
            )
        except FileNotFoundError:
            return False

    def mapped(self, array: str) -> np.ndarray:
        """Map an array into memory, with the shape [row * entry, ...]."""
        shape, dtype = self._rows[array]
        return arrays.map_array(self._chunks[array], (self.rows * shape[0], *shape[1:]), dtype)

    def read(self, array: str, row: int, count: int) -> np.ndarray:
        """Read `count` rows of an array from `row` on, or as many of them as are there."""
        (shape, dtype), size = self._rows[array], self._row_bytes(array)
        with self._chunks[array].open("rb") as file:
            file.seek(row * size)
            data = file.read(count * size)
        return np.frombuffer(data[: len(data) // size * size], dtype).reshape(-1, *shape)

    def read_run(self, record: Record) -> tuple[np.ndarray, np.ndarray] | None:
        """Return a record's rows and seconds, or None if any of their checksums fails."""
        with suppress(FileNotFoundError):
            rows, checks, seconds = (self.read(array, record.row, record.frames) for array in self._rows)
            sums = zlib.crc32(rows.tobytes()), zlib.crc32(seconds.tobytes())
            if sums == (record.crc32, record.seconds_crc32) and np.array_equal(checks, row_checks(rows)):
                return rows, seconds
        return None

    def mark_suspect(self) -> None:
        """Leave a mark, by which the next extraction finds the damage without reading the whole cache."""
        with suppress(OSError):  # the cache may be read-only
            (self.cache / INCOMING / f"{self.name}{SUSPECT}").touch()

    def damage(self) -> DamageError:
        self.mark_suspect()
        videos = sorted({record.video for record in self.records if self.read_run(record) is None})
        affects = f"affects {len(videos)} videos ({some(videos)})" if videos else "leaves its videos in doubt"
        return DamageError(
            f"{self.folder} is damaged, which {affects}; `tssl verify {self.cache}` finds all damage, "
            "and `tssl extract` then redoes it"
        )

    def remove(self) -> None:
        """Take the part out of the cache in one step. If its table is damaged, it is only set aside.

        So it is on a network file system, where deleting it would kill readers on other machines.
        """
        aside = self.cache / INCOMING / f"{self.name}.{'old' if self.table_sound else 'damaged'}"
        with suppress(FileNotFoundError):  # another process may be doing the same
            self.folder.rename(aside)
            os.utime(aside)
        if self.table_sound and not is_on_network(self.cache):
            shutil.rmtree(aside, ignore_errors=True)
        (self.cache / INCOMING / f"{self.name}{SUSPECT}").unlink(missing_ok=True)


def read_parts(cache: Path, stream: Stream) -> tuple[list[Part], list[Part]]:
    """Return all parts of a stream, and those of them that are not whole."""
    while True:
        names = sorted(
            entry.name
            for entry in os.scandir(cache / stream.folder)
            if entry.is_dir() and entry.name[0] != "."
        )
        parts = [Part(cache, stream, name) for name in names]
        broken = [part for part in parts if not part.is_whole()]
        if all(part.folder.exists() for part in broken):  # else a compaction has just replaced one
            return parts, broken
