"""A writer creates a cache and adds immutable parts to it."""

import fcntl
import platform
import shutil
import time
import uuid
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tssl._core.artefact import (
    STALE_SECONDS,
    SaveTimer,
    claim_folder,
    fingerprint,
    new_folder,
    publish,
    read_json,
)
from tssl.cache import arrays
from tssl.cache.parts import table_checksum, token_checks
from tssl.cache.records import COLUMNS, INCOMING, PARTS, SETTINGS, Record
from tssl.cache.spec import CacheSpec

PART_BYTES = 256 * 2**20
RUN_BYTES = 4 * 2**20  # the most that one video keeps in memory
_HOST = fingerprint(platform.node())[:6]


def create_cache(
    path: Path, spec: CacheSpec, trials: list[dict[str, Any]], model: tuple[bytes, ...] | None = None
) -> bool:
    """Create a cache. Return False if another writer has set its settings first."""
    claim_folder(path, "cache")
    arrays.write_group(path / PARTS)
    arrays.write_group(path / INCOMING)
    try:
        with new_folder(path / SETTINGS) as folder:
            arrays.write_group(folder, {**asdict(spec), "trials": trials})
            if model:
                arrays.write_model(folder, model)
    except OSError:
        if not (path / SETTINGS).exists():
            raise
        return False
    return True


def record_encoder_path(path: Path, name: str) -> None:
    """Remember where an encoder has moved, for later videos and queries."""
    stored = read_json(path / SETTINGS / "zarr.json")["attributes"]
    stored["settings"]["encoder"] = stored["encoder"]["name"] = name
    arrays.write_group(path / SETTINGS, stored)


@dataclass
class _PendingRecord:
    record: Record
    tokens: list[np.ndarray] = field(default_factory=list)
    seconds: list[np.ndarray] = field(default_factory=list)
    size: int = 0


class CacheWriter:
    """A writer takes the frames of several videos at once, each in order. Writers share no state."""

    def __init__(self, path: Path, spec: CacheSpec) -> None:
        self._path, self._timer = path, SaveTimer()
        self._row_shape = (spec.settings.views, spec.encoder.dim)
        self._runs: dict[str, _PendingRecord] = {}
        self._file: BinaryIO | None = None
        self._busy = False  # stays set if a call is interrupted, which may leave the part inconsistent
        self._sweep()
        self._reset()

    def __enter__(self) -> CacheWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sweep(self) -> None:
        """Remove what killed writers left. A live writer holds a lock, which other machines may not see."""
        for part in (self._path / INCOMING).glob("*.old"):
            shutil.rmtree(part, ignore_errors=True)
        for part in (self._path / INCOMING).glob("*.new"):
            with suppress(OSError), (chunk := arrays.chunk_path(part / "tokens", 3)).open("r+b") as file:
                stale = time.time() - chunk.stat().st_mtime > STALE_SECONDS
                if stale or (_HOST in part.name and file.read(1)):  # a writer locks before it writes
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(part)

    def _reset(self) -> None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{_HOST}{uuid.uuid4().hex[:8]}"
        self._part = self._path / INCOMING / f"{name}.new"
        self._records: list[Record] = []
        self._seconds: list[np.ndarray] = []
        self._checks: list[np.ndarray] = []
        self._rows = 0

    def begin(self, video: str, revision: int, first: int, path: str, stamp: str, digest: str) -> None:
        record = Record(video, revision, first, path=path, stamp=stamp, digest=digest)
        self._runs[video] = _PendingRecord(record)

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
        self._timer.save_if_due(self.flush, force=self._file is not None and self._file.tell() >= PART_BYTES)
        self._busy = False

    def abandon(self, video: str) -> None:
        """Give up on a video. What was written of it stays invisible, since it never ends."""
        self._runs.pop(video, None)

    def put(
        self, record: Record, tokens: np.ndarray | None = None, seconds: np.ndarray | None = None
    ) -> None:
        """Store one run in the current part. A record without tokens deletes or moves its video."""
        was_busy, self._busy = self._busy, True
        if self._file is None:
            (self._part / "tokens").mkdir(parents=True)
            self._file = arrays.chunk_path(self._part / "tokens", 3).open("wb")
            with suppress(OSError):  # some cluster file systems have no locks, and then nobody sweeps
                fcntl.flock(self._file, fcntl.LOCK_EX)
        tokens = np.empty((0, *self._row_shape), "<f2") if tokens is None else np.ascontiguousarray(tokens)
        seconds = np.empty(0) if seconds is None else seconds.astype("<f8")
        gaps, data = np.diff(seconds).round(6).tolist() or [0.0], tokens.tobytes()
        self._file.write(data)
        self._records.append(
            record._replace(
                frames=len(seconds),
                row=self._rows,
                last=round(float(seconds.max(initial=0)), 6),
                shortest=min(gaps),
                longest=max(gaps),
                crc32=zlib.crc32(data),
                seconds_crc32=zlib.crc32(seconds.tobytes()),
            )
        )
        self._seconds.append(seconds)
        self._checks.append(token_checks(tokens))
        self._rows += len(seconds)
        self._busy = was_busy

    def _write(self, run: _PendingRecord, ends: bool) -> None:
        self.put(run.record._replace(ends=ends), np.concatenate(run.tokens), np.concatenate(run.seconds))
        run.record = run.record._replace(first=run.record.first + sum(map(len, run.seconds)))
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
                arrays.write_array(self._part / "seconds", np.concatenate(self._seconds), "frame")
                arrays.write_array(self._part / "checks", np.concatenate(self._checks), "frame", "view")
                publish(self._part, self._path / PARTS / f"{self._part.stem}-{table_checksum(self._part)}")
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
