"""One stream of a cache is read through memory maps, without zarr or PyTorch."""

import difflib
import errno
import sys
import threading
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from tssl._core.errors import TsslError
from tssl._core.launch import collector_paused
from tssl.cache.parts import Part, read_parts, row_checks
from tssl.cache.records import Catalogue, catalogue
from tssl.cache.streams import Stream, Track
from tssl.video.clock import Clock, in_step, median_fps

_MAX_OPEN_PARTS = 10_000  # of one stream; Linux allows a process 65,530 maps


def _open_parts_allowed(parts: int) -> int:
    """Return how many parts of a stream may be mapped at once.

    Each holds two file descriptors, so the usual limit of 1,024 is raised for a large cache.
    """
    if sys.platform == "win32":
        return _MAX_OPEN_PARTS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * min(parts, _MAX_OPEN_PARTS)
    if 0 < soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := wanted if hard < 0 else min(wanted, hard), hard))
    return min(_MAX_OPEN_PARTS, soft // 8) if soft > 0 else _MAX_OPEN_PARTS


@dataclass(frozen=True)
class _StoredRows:
    reader: StreamReader
    video_id: str

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.reader.rows(self.video_id, rows)


class StreamReader:
    """A reader sees the videos that were complete when it opened the stream, in order of their ids."""

    def __init__(self, path: Path, stream: Stream, only: Iterable[str] | None = None) -> None:
        self.path, self.stream = path, stream
        self._lock = threading.RLock()
        self._clocks: dict[float | None, Clock] = {}
        self._left: set[str] = set()  # videos whose rows a compaction has freed since
        self.catalogue = self._read()
        for video in () if only is None else self.catalogue.videos.keys() - only:
            del self.catalogue.videos[video]
        self.video_ids: list[str] = list(self.catalogue.videos)
        self.frame_counts = np.array([v.frames for v in self.catalogue.videos.values()], dtype=np.int64)

    def __len__(self) -> int:
        return len(self.video_ids)

    @collector_paused()
    def _read(self) -> Catalogue:
        parts, broken = read_parts(self.path, self.stream)
        if broken:
            raise broken[0].damage()
        self.parts = {part.name: part for part in parts}
        self._maps: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._max_maps = _open_parts_allowed(len(parts))
        return catalogue(record for part in parts for record in part.records)

    def _retry_if_moved[T](self, read: Callable[[], T]) -> T:
        """Call `read`, and call it again if a compaction has moved the rows since the cache was opened."""
        tries = 100
        with self._lock:
            while True:
                try:
                    return read()
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ESTALE) or not (
                        tries := tries - 1
                    ):  # NFS says the second
                        raise
                    now, videos = self._read().videos, self.catalogue.videos
                for video, stored in videos.items():
                    if video in now and now[video].source.digest == stored.source.digest:
                        videos[video] = now[video]
                    elif any(record.part not in self.parts for record in stored.records):
                        self._left.add(video)
                self.__dict__.pop("_layout", None)

    def _check_there(self, videos: Iterable[str]) -> None:
        for video in self._left.intersection(videos if self._left else ()):
            raise TsslError(f"{video} has left {self.path} meanwhile; run the command again")

    def _mapped(self, part: Part) -> tuple[np.ndarray, np.ndarray]:
        """Return a part's [row * entry, ...] values and their checksums, as memory maps."""
        if part.name not in self._maps:
            if len(self._maps) >= self._max_maps:
                self._maps.popitem()  # drop the newest, because batches sweep the parts in order
            self._maps[part.name] = part.mapped(self.stream.name), part.mapped("checks")
        return self._maps[part.name]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {video: position for position, video in enumerate(self.video_ids)}

    def positions(self, video_ids: Iterable[str]) -> np.ndarray:
        """Return the position of each of these videos in `self.video_ids`."""
        try:
            return np.array([self._positions[video] for video in video_ids], dtype=np.int64)
        except KeyError as error:
            close = difflib.get_close_matches(str(error.args[0]), self.video_ids[:5000], n=1, cutoff=0)
            like = f"ids look like {close[0]!r}" if close else "it is empty"
            raise TsslError(f"{self.path} has no video {error.args[0]!r}; {like}") from None

    def rows(self, video_id: str, which: slice = slice(None)) -> np.ndarray:
        """Read consecutive rows of a video, and check them against their checksums."""

        def read() -> np.ndarray:
            self._check_there([video_id])
            revision = self.catalogue.videos[video_id]
            start, stop, _ = which.indices(revision.frames)
            runs = [np.empty((0, *self.stream.shape), self.stream.dtype)]
            for record in revision.records:
                if (count := min(stop, record.first + record.frames) - start) > 0:
                    part, row = self.parts[record.part], record.row + start - record.first
                    runs.append(part.read(self.stream.name, row, count))
                    sound = np.array_equal(row_checks(runs[-1]), part.read("checks", row, count))
                    whole = count == record.frames
                    if len(runs[-1]) < count or not sound or (whole and zlib.crc32(runs[-1]) != record.crc32):
                        raise part.damage()
                    start += count
            return np.concatenate(runs)

        self.positions([video_id])
        return self._retry_if_moved(read)

    def timestamps(self, video_id: str) -> np.ndarray:
        """Return the time of each row, in seconds since the video's first frame."""

        def read() -> np.ndarray:
            self._check_there([video_id])
            runs, frames = [], 0
            for record in self.catalogue.videos[video_id].records:
                seconds = self.parts[record.part].read("seconds", record.row, record.frames)
                if zlib.crc32(seconds) != record.seconds_crc32:
                    raise self.parts[record.part].damage()
                runs.append(seconds[frames - record.first :])
                frames = record.first + record.frames
            return np.concatenate(runs)

        self.positions([video_id])
        return self._retry_if_moved(read)

    def track(self, video_id: str) -> Track:
        """Return a video's times, and rows that are read only when they are sliced."""
        return Track(_StoredRows(self, video_id), self.timestamps(video_id))

    @cached_property
    def last_seconds(self) -> np.ndarray:
        return np.array([video.records[-1].last for video in self.catalogue.videos.values()])

    def median_fps(self, video_ids: Iterable[str]) -> float:
        """Return the median, over these videos, of the frames that were kept per second."""
        videos = self.positions(video_ids)
        return median_fps(self.frame_counts[videos], self.last_seconds[videos])

    def clock(self, fps: float | None) -> Clock:
        if fps not in self._clocks:
            uneven = (
                (index, self.timestamps(video))
                for index, (video, revision) in enumerate(self.catalogue.videos.items())
                if not all(in_step(r.shortest, r.longest, fps) for r in revision.records if r.longest)
            )
            self._clocks[fps] = Clock(self.frame_counts, uneven, fps)
        return self._clocks[fps]

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, list[Part]]:
        """Number the frames of all videos in one sequence, and return what is needed to locate one.

        These are each video's first number, each run's first number, the shift from a run's numbers to its
        rows, each run's part as an index, and the parts.
        """
        numbers = {name: number for number, name in enumerate(self.parts)}
        runs = [
            (position, record.first, record.row, numbers.get(record.part, -1))
            for position, video in enumerate(self.catalogue.videos.values())
            for record in video.records
        ]
        videos, firsts, rows, parts = np.array(runs).T
        video_starts = np.cumsum(self.frame_counts) - self.frame_counts
        run_starts = video_starts[videos] + firsts
        return video_starts, run_starts, rows - run_starts, parts, list(self.parts.values())

    def _gather(self, videos: np.ndarray, frames: np.ndarray, entries: np.ndarray) -> np.ndarray:
        self._check_there(self.video_ids[video] for video in videos)
        video_starts, run_starts, row_shifts, run_parts, parts = self._layout
        numbers = video_starts[videos] + frames
        runs = np.searchsorted(run_starts, numbers, side="right") - 1
        order = np.argsort(run_parts[runs], kind="stable")  # so that each part is visited once
        rows = ((numbers + row_shifts[runs]) * self.stream.shape[0] + entries)[order]
        owners = run_parts[runs[order]]
        values = np.empty((len(rows), *self.stream.shape[1:]), self.stream.dtype)
        checks = np.empty(len(rows), "<u4")
        for start, stop in pairwise(np.flatnonzero(np.diff(owners, prepend=-1, append=-1)).tolist()):
            for mapped, target in zip(self._mapped(parts[owners[start]]), (values, checks), strict=True):
                target[order[start:stop]] = mapped.take(rows[start:stop], axis=0)
        for index in np.flatnonzero(row_checks(values[None])[0] != checks):
            raise parts[run_parts[runs[index]]].damage()
        return values

    def gather(self, videos: np.ndarray, frames: np.ndarray, entries: np.ndarray | int = 0) -> np.ndarray:
        """Return entries of rows, such as views of frames. The three arguments broadcast together.

        `videos` are positions in `video_ids`.
        """
        videos, frames, entries = np.broadcast_arrays(videos, frames, entries)
        size, *shape = self.stream.shape
        if ((frames < 0) | (frames >= self.frame_counts[videos]) | (entries < 0) | (entries >= size)).any():
            raise IndexError("a frame or view lies outside its video")
        flat = [np.ravel(numbers) for numbers in (videos, frames, entries)]
        return self._retry_if_moved(lambda: self._gather(*flat)).reshape(*frames.shape, *shape)

    def source(self, video_id: str) -> Path:
        """Return the path at which the video was last seen."""
        return Path(self.catalogue.videos[video_id].source.path)

    def digest(self, video_id: str) -> str:
        """Return the digest of the source video's content."""
        return self.catalogue.videos[video_id].source.digest
