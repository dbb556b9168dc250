"""Creating a cache, and adding immutable parts to it."""

import fcntl
import shutil
import time
import uuid
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tssl.artefact import new_folder, new_manifest, publish, read_json, write_json
from tssl.cache import arrays
from tssl.cache.records import COLUMNS, INCOMING, PARTS, Record
from tssl.cache.spec import CacheSpec

PART_SECONDS = 50.0  # so that a kill loses less than a minute
PART_BYTES = 256 * 2**20
RUN_BYTES = 4 * 2**20  # the most that one video keeps in memory


def create_cache(
    path: Path, spec: CacheSpec, trials: list[dict[str, Any]], model: tuple[bytes, ...] | None = None
) -> None:
    with new_folder(path) as folder:
        arrays.write_group(folder, new_manifest("cache", **asdict(spec), trials=trials))
        arrays.write_group(folder / PARTS)
        arrays.write_group(folder / INCOMING)
        if model:
            arrays.write_model(folder, model)


def record_encoder_path(path: Path, folder: str) -> None:
    """Remember where an encoder's folder has moved, for later videos and queries."""
    root = read_json(path / "zarr.json")
    root["attributes"]["settings"]["encoder"] = root["attributes"]["encoder"]["name"] = folder
    write_json(path / "zarr.json", root)


@dataclass
class _Run:
    record: Record
    tokens: list[np.ndarray] = field(default_factory=list)
    seconds: list[np.ndarray] = field(default_factory=list)
    size: int = 0


class CacheWriter:
    """Takes the frames of several videos at once, each in order. Writers share nothing with each other."""

    def __init__(self, path: Path, spec: CacheSpec) -> None:
        self._path = path
        self._row_shape = (spec.settings.views, spec.encoder.dim)
        self._runs: dict[str, _Run] = {}
        self._file: BinaryIO | None = None
        self._busy = False  # stays set if a call is interrupted, which may leave the part inconsistent
        self._sweep()
        self._reset()

    def _sweep(self) -> None:
        """Remove the parts of writers that were killed. A living writer holds a lock on its tokens."""
        for part in (self._path / INCOMING).glob("*/"):
            with suppress(OSError), arrays.chunk_path(part / "tokens", 3).open("r+b") as file:
                if file.read(1):  # a writer locks before it writes
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(part)

    def _reset(self) -> None:
        self._part = self._path / INCOMING / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        self._records: list[Record] = []
        self._seconds: list[np.ndarray] = []
        self._rows = 0
        self._deadline = time.monotonic() + PART_SECONDS

    def begin(self, video: str, revision: int, first: int, path: str, stamp: str, digest: str) -> None:
        self._runs[video] = _Run(Record(video, revision, first, 0, False, 0, 0, path, stamp, digest))

    def add(self, video: str, tokens: np.ndarray, seconds: np.ndarray, ends: bool) -> None:
        """Append [frame, view, dim] tokens and their times to a video that was begun."""
        run, self._busy = self._runs[video], True
        run.tokens.append(tokens.astype("<f2", copy=False))
        run.seconds.append(seconds)
        run.size += run.tokens[-1].nbytes
        if ends or run.size >= RUN_BYTES:
            self._write(run, ends)
        if ends:
            del self._runs[video]
        if time.monotonic() > self._deadline or (self._file and self._file.tell() >= PART_BYTES):
            self.flush()
        self._busy = False

    def abandon(self, video: str) -> None:
        """Give up on a video. What was written of it stays invisible, since it never ends."""
        self._runs.pop(video, None)

    def _write(self, run: _Run, ends: bool) -> None:
        if self._file is None:
            (self._part / "tokens").mkdir(parents=True)
            self._file = arrays.chunk_path(self._part / "tokens", 3).open("wb")
            with suppress(OSError):  # some cluster file systems have no locks, and then nobody sweeps
                fcntl.flock(self._file, fcntl.LOCK_EX)
        data, seconds = np.concatenate(run.tokens).tobytes(), np.concatenate(run.seconds)
        self._file.write(data)
        frames = len(seconds)
        self._records.append(
            run.record._replace(frames=frames, ends=ends, row=self._rows, crc32=zlib.crc32(data))
        )
        self._seconds.append(seconds)
        self._rows += frames
        run.record = run.record._replace(first=run.record.first + frames)
        run.tokens, run.seconds, run.size = [], [], 0

    def flush(self) -> None:
        """Publish everything so far as a part, with the beginnings of unfinished videos."""
        self._busy = True
        for run in self._runs.values():
            if run.tokens:
                self._write(run, ends=False)
        if self._file is not None:
            with self._file:
                self._file.flush()
                table = {name: [getattr(record, name) for record in self._records] for name in COLUMNS}
                arrays.write_group(self._part, table)
                shape = (self._rows, *self._row_shape)
                arrays.describe_array(self._part / "tokens", shape, "float16", ("frame", "view", "dim"))
                arrays.write_vector(
                    self._part / "seconds", np.concatenate(self._seconds, dtype="<f8"), "frame"
                )
                publish(self._part, self._path / PARTS / self._part.name)
            self._file = None
        self._reset()
        self._busy = False

    def close(self) -> None:
        """Publish what is sound, also after an error or Ctrl-C, and remove the rest."""
        try:
            if not self._busy:
                self.flush()
        finally:
            if self._file is not None:
                with suppress(OSError):
                    self._file.close()
            shutil.rmtree(self._part, ignore_errors=True)
