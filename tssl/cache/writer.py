"""A writer creates a cache and adds immutable parts to it."""

import platform
import shutil
import time
import uuid
import zlib
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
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
    write_manifest,
)
from tssl._core.errors import TsslError
from tssl._core.limits import is_on_network
from tssl._core.locks import locked
from tssl.cache import arrays
from tssl.cache.parts import row_checks, table_checksum
from tssl.cache.reader import FeatureCache, read_spec
from tssl.cache.records import COLUMNS, INCOMING, SETTINGS, Record
from tssl.cache.spec import CacheSpec
from tssl.cache.streams import TEXT, TOKENS, Stream

PART_BYTES = 256 * 2**20
RUN_BYTES = 4 * 2**20  # the most that one video keeps in memory
KEPT_FOR_READERS = 7 * 86_400  # seconds that a replaced part stays on a network file system
_HOST = fingerprint(platform.node())[:6]


def _claim_settings(folder: Path, attributes: dict[str, Any], model: tuple[bytes, ...] | None) -> bool:
    """Store settings with their int8 model. Return False if another writer has stored its own first."""
    try:
        with new_folder(folder) as filled:
            arrays.write_group(filled, attributes)
            if model:
                arrays.write_model(filled, model)
    except OSError:
        if not folder.exists():
            raise
        return False
    return True


def _make_folders(path: Path, spec: CacheSpec) -> None:
    for name in (INCOMING, *(stream.folder for stream in spec.streams.values())):
        arrays.write_group(path / name)
    write_manifest(path, "cache")  # a release that knows only an older format must no longer add to it


def create_cache(
    path: Path, spec: CacheSpec, trials: list[dict[str, Any]], model: tuple[bytes, ...] | None = None
) -> bool:
    """Create a cache without its text stream. Return False if another writer has set its settings first."""
    claim_folder(path, "cache")
    _make_folders(path, spec := replace(spec, text=None))
    return _claim_settings(path / SETTINGS, {**asdict(spec), "trials": trials}, model)


def add_text_stream(path: Path, spec: CacheSpec, model: tuple[bytes, ...] | None = None) -> bool:
    """Give a cache the empty text stream of `spec`. Return False if another writer has done so first."""
    _make_folders(path, spec)
    return _claim_settings(path / SETTINGS / TEXT, asdict(spec)["text"], model)


def copy_settings(cache: FeatureCache, spec: CacheSpec, path: Path) -> None:
    """Create an empty cache that embeds as `cache` does. `spec` is that cache's, with or without text."""

    def model(own: CacheSpec, folder: Path) -> tuple[bytes, ...] | None:
        return arrays.read_model(folder) if own.has_int8_model else None

    create_cache(path, spec, cache.trials, model(spec, cache.path / SETTINGS))
    if spec.text:
        add_text_stream(path, spec, model(spec.for_text, cache.path / SETTINGS / TEXT))


def update_spec(path: Path, spec: CacheSpec) -> None:
    """Record that the encoder or the text model has moved, or that the cache gains flow."""
    stored = read_json(path / SETTINGS / "zarr.json")["attributes"]
    stored["settings"]["encoder"] = stored["encoder"]["name"] = spec.encoder.name
    if spec.settings.flow:
        _make_folders(path, spec)
        stored["settings"]["flow"] = True
    arrays.write_group(path / SETTINGS, stored)
    if spec.text:
        arrays.write_group(path / SETTINGS / TEXT, asdict(spec.text))


@dataclass
class _PendingRecord:
    record: Record
    rows: list[np.ndarray] = field(default_factory=list)
    seconds: list[np.ndarray] = field(default_factory=list)
    size: int = 0


def _sweep(incoming: Path) -> None:
    """Remove what killed writers left. A live writer holds a lock, which other machines may not see."""
    for part in (*incoming.glob("*.old"), *incoming.glob("*.new")):
        with suppress(OSError):
            age = time.time() - max(path.stat().st_mtime for path in (part, *part.glob("*/c.*")))
            if part.suffix == ".old":
                if age > KEPT_FOR_READERS or not is_on_network(incoming):
                    shutil.rmtree(part)
            elif age > STALE_SECONDS or _HOST in part.name:
                with locked(lock := part.with_suffix(".lock")) as free:
                    if free and (lock.exists() or age > STALE_SECONDS):
                        shutil.rmtree(part)


class _PartWriter:
    """This fills one part of one stream at a time."""

    def __init__(self, cache: Path, stream: Stream) -> None:
        self.cache, self.stream = cache, stream
        self.runs: dict[str, _PendingRecord] = {}
        self._held = ExitStack()
        self._reset()

    def _reset(self) -> None:
        self._held.close()
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{_HOST}{uuid.uuid4().hex[:8]}"
        self._part = self.cache / INCOMING / f"{name}.new"
        self.file: BinaryIO | None = None
        self._records: list[Record] = []
        self._seconds: list[np.ndarray] = []
        self._checks: list[np.ndarray] = []
        self._rows = 0

    def put(self, record: Record, rows: np.ndarray | None, seconds: np.ndarray | None) -> None:
        stream = self.stream
        if self.file is None:
            self._held.enter_context(locked(self._part.with_suffix(".lock")))
            (self._part / stream.name).mkdir(parents=True)
            self.file = arrays.chunk_path(self._part / stream.name, len(stream.axes)).open("wb")
        rows = np.empty((0, *stream.shape), stream.dtype) if rows is None else np.ascontiguousarray(rows)
        seconds = np.empty(0) if seconds is None else seconds.astype("<f8")
        gaps, data = np.diff(seconds).round(6).tolist() or [0.0], rows.tobytes()
        self.file.write(data)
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
        self._checks.append(row_checks(rows))
        self._rows += len(seconds)

    def write(self, run: _PendingRecord, ends: bool) -> None:
        self.put(run.record._replace(ends=ends), np.concatenate(run.rows), np.concatenate(run.seconds))
        run.record = run.record._replace(first=run.record.first + sum(map(len, run.seconds)))
        run.rows, run.seconds, run.size = [], [], 0

    def publish(self) -> None:
        for run in self.runs.values():
            if run.rows:
                self.write(run, ends=False)
        if self.file is None:
            return
        stream, part = self.stream, self._part
        self.file.close()  # Windows renames no folder in which a file is open
        arrays.write_group(part, {name: [getattr(r, name) for r in self._records] for name in COLUMNS})
        shape, dtype = (self._rows, *stream.shape), np.dtype(stream.dtype).name
        arrays.describe_array(part / stream.name, shape, dtype, stream.axes)
        arrays.write_array(part / "seconds", np.concatenate(self._seconds), stream.axes[0])
        arrays.write_array(part / "checks", np.concatenate(self._checks), *stream.axes[:2])
        publish(part, self.cache / stream.folder / f"{part.stem}-{table_checksum(part)}")
        self._reset()

    def discard(self) -> None:
        if self.file is not None:
            with suppress(OSError):
                self.file.close()
        shutil.rmtree(self._part, ignore_errors=True)
        self._held.close()


class CacheWriter:
    """A writer takes the rows of several videos and streams at once, each in order. Writers share no state.

    End a video's tokens after its other streams. Then a video that readers see has all of them.
    """

    def __init__(self, path: Path, spec: CacheSpec) -> None:
        self._path, self._timer, self._identity = path, SaveTimer(), _identity(spec)
        self._streams = {name: _PartWriter(path, stream) for name, stream in spec.streams.items()}
        self._busy = False  # stays set if a call is interrupted, which may leave a part inconsistent
        _sweep(path / INCOMING)

    def __enter__(self) -> CacheWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin(
        self, video: str, revision: int, first: int, path: str, stamp: str, digest: str, stream: str = TOKENS
    ) -> None:
        record = Record(video, revision, first, path=path, stamp=stamp, digest=digest)
        self._streams[stream].runs[video] = _PendingRecord(record)

    def add(
        self,
        video: str,
        rows: np.ndarray,
        seconds: np.ndarray,
        ends: bool,
        stream: str = TOKENS,
        loss: str = "",
    ) -> None:
        """Append rows and their times to a video that was begun in this stream."""
        writer = self._streams[stream]
        run, self._busy = writer.runs[video], True
        run.record = run.record._replace(loss=loss)
        run.rows.append(rows.astype(writer.stream.dtype, copy=False))
        run.seconds.append(seconds)
        run.size += run.rows[-1].nbytes
        if ends or run.size >= RUN_BYTES:
            writer.write(run, ends)
        if ends:
            del writer.runs[video]
        self._timer.save_if_due(
            self.flush, force=writer.file is not None and writer.file.tell() >= PART_BYTES
        )
        self._busy = False

    def abandon(self, video: str) -> None:
        """Give up on a video. What was written of it stays invisible, since it never ends."""
        for writer in self._streams.values():
            writer.runs.pop(video, None)

    def put(
        self,
        record: Record,
        rows: np.ndarray | None = None,
        seconds: np.ndarray | None = None,
        stream: str = TOKENS,
    ) -> None:
        """Store one run in the stream's current part. A record without rows deletes or moves its video."""
        self._busy = True
        self._streams[stream].put(record, rows, seconds)
        self._busy = False

    def flush(self) -> None:
        """Publish everything so far as one part of each stream, with the beginnings of unfinished videos."""
        self._busy = True
        if _identity(read_spec(self._path)[0]) != self._identity:
            raise TsslError(f"another writer has given {self._path} other settings; use a folder for each")
        for writer in self._streams.values():
            writer.publish()
        self._busy = False

    def close(self) -> None:
        """Publish what is sound, also after an error or Ctrl-C, and remove the rest."""
        try:
            if not self._busy:
                self.flush()
        finally:
            for writer in self._streams.values():
                writer.discard()


def _identity(spec: CacheSpec) -> list[Any]:
    """Return what decides a cache's rows, and so may never change under a writer."""
    return [spec.token_space(), vars(spec.settings) | dict.fromkeys(("encoder", "decoder", "flow"))]
