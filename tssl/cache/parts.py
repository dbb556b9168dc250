"""One immutable part of a cache on disk: its table, its arrays, and their checksums."""

import json
import os
import shutil
import zlib
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from pathlib import Path

import numpy as np

from tssl._core.errors import TsslError
from tssl._core.text import some
from tssl.cache import arrays
from tssl.cache.records import COLUMNS, INCOMING, PARTS, Record

SUSPECT = ".suspect"


class DamageError(TsslError):
    """Stored tokens are not what was written."""


@lru_cache
def _multipliers(count: int) -> np.ndarray:
    return np.array([zlib.crc32(str(place).encode()) | 1 for place in range(count)], np.uint32)


def token_checks(tokens: np.ndarray) -> np.ndarray:
    """[...] uint32 of [..., dim] float16: a checksum that is cheap enough for every read."""
    words = tokens.view("<u4") if tokens.shape[-1] % 2 == 0 else tokens.view("<u2").astype(np.uint32)
    return np.einsum("...d,d->...", words, _multipliers(words.shape[-1])) + np.uint32(1)


def table_checksum(folder: Path) -> str:
    """A part's name ends with this."""
    return f"{zlib.crc32((folder / 'zarr.json').read_bytes()):08x}"


class Part:
    def __init__(self, cache: Path, name: str, views: int, dim: int) -> None:
        """`records` is None if the table is damaged."""
        self.cache, self.name, self.folder = cache, name, cache / PARTS / name
        self._rows = {"tokens": ((views, dim), "<f2"), "checks": ((views,), "<u4"), "seconds": ((), "<f8")}
        self.records: list[Record] | None = None
        self.rows = 0
        with suppress(FileNotFoundError):
            stored = (self.folder / "zarr.json").read_bytes()
            if name.endswith(f"{zlib.crc32(stored):08x}"):
                table = json.loads(stored)["attributes"]
                rows = zip(*(table[column] for column in COLUMNS), repeat(name), strict=False)
                self.records, self.rows = list(map(tuple.__new__, repeat(Record), rows)), sum(table["frames"])

    def _chunk(self, array: str) -> Path:
        return arrays.chunk_path(self.folder / array, 1 + len(self._rows[array][0]))

    def _row_bytes(self, array: str) -> int:
        shape, dtype = self._rows[array]
        return int(np.prod(shape)) * np.dtype(dtype).itemsize

    @property
    def size(self) -> int:
        return self.rows * sum(map(self._row_bytes, self._rows))

    def whole(self) -> bool:
        """Whether every file is there with its size, which takes no reading."""
        try:
            sizes = [
                self._chunk(array).stat().st_size == self.rows * self._row_bytes(array)
                for array in self._rows
            ]
        except FileNotFoundError:
            return False
        return self.records is not None and all(sizes)

    def mapped(self, array: str) -> np.ndarray:
        """[row * view, ...]."""
        shape, dtype = self._rows[array]
        return arrays.map_array(self._chunk(array), (self.rows * shape[0], *shape[1:]), dtype)

    def read(self, array: str, row: int, count: int) -> np.ndarray:
        """These rows, or as many of them as are there."""
        (shape, dtype), size = self._rows[array], self._row_bytes(array)
        with self._chunk(array).open("rb") as file:
            file.seek(row * size)
            data = file.read(count * size)
        return np.frombuffer(data[: len(data) // size * size], dtype).reshape(-1, *shape)

    def run(self, record: Record) -> tuple[np.ndarray, np.ndarray] | None:
        """A record's tokens and seconds, or None if any of their checksums fails."""
        with suppress(FileNotFoundError):
            tokens, checks, seconds = (self.read(array, record.row, record.frames) for array in self._rows)
            sums = zlib.crc32(tokens.tobytes()), zlib.crc32(seconds.tobytes())
            if sums == (record.crc32, record.seconds_crc32) and np.array_equal(checks, token_checks(tokens)):
                return tokens, seconds
        return None

    def suspect(self) -> None:
        """Leave a mark, by which the next extraction finds the damage without reading the whole cache."""
        with suppress(OSError):  # the cache may be read-only
            (self.cache / INCOMING / f"{self.name}{SUSPECT}").touch()

    def damage(self, videos: list[str] | None = None) -> DamageError:
        self.suspect()
        videos = sorted(set(videos or [r.video for r in self.records or () if self.run(r) is None]))
        affects = f"affects {len(videos)} videos ({some(videos)})" if videos else "leaves its videos in doubt"
        return DamageError(
            f"{self.folder} is damaged, which {affects}; `tssl verify {self.cache}` finds all damage, "
            "and `tssl extract` then redoes it"
        )

    def remove(self) -> None:
        """It leaves `parts` in one step. One whose table cannot be read is only set aside."""
        aside = self.cache / INCOMING / f"{self.name}.{'damaged' if self.records is None else 'old'}"
        with suppress(FileNotFoundError):  # another process may be doing the same
            self.folder.rename(aside)
        if self.records is not None:
            shutil.rmtree(aside, ignore_errors=True)
        (self.cache / INCOMING / f"{self.name}{SUSPECT}").unlink(missing_ok=True)


def read_parts(cache: Path, views: int, dim: int) -> tuple[list[Part], list[Part]]:
    """All parts, and those of them that are not whole."""
    while True:
        names = sorted(
            entry.name for entry in os.scandir(cache / PARTS) if entry.is_dir() and entry.name[0] != "."
        )
        parts = [Part(cache, name, views, dim) for name in names]
        broken = [part for part in parts if not part.whole()]
        if all(part.folder.exists() for part in broken):  # else a compaction has just replaced one
            return parts, broken
