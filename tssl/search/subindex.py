"""A subindex is one searchable set of vectors, with a row for each video or for each window of a video."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path

import faiss
import numpy as np
import safetensors.numpy

from tssl._core.artefact import file_crc, read_json, write_json
from tssl._core.errors import TsslError
from tssl._core.tensors import safetensors_bytes
from tssl.features.fusion import APPEARANCE, Fusion, Mix
from tssl.features.spans import Components
from tssl.features.windows import HOPS, window_counts
from tssl.search.store import VectorStore

_TABLE, _VECTORS, _STATISTICS = "layer.json", "vectors.faiss", "statistics.safetensors"
_TUNING_QUERIES = 200
_CHECKED_BYTES = 2**28  # a larger file is checked by `tssl index`, and not at every query


@dataclass(frozen=True)
class Hit:
    video: str
    score: float  # a cosine, from -1 to 1; for words, from 0 to 1
    start: float | None = None  # seconds, for a moment
    end: float | None = None

    def overlaps(self, video: str, start: float, end: float) -> bool:
        return self.video == video and (self.start or 0) < end and start < (self.end or math.inf)


@dataclass(kw_only=True)
class Contents:
    """This is the stored table of a subindex. Its videos are listed in the order of their rows."""

    key: str  # a fingerprint of all that decides a vector, apart from the video
    window: float  # seconds; 0 for whole videos
    weights: dict[str, float]  # of the components, as stored
    motion: float  # motion's share of a fused score
    fitted: int  # the rows that the statistics and the lists were made for
    videos: list[str] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    durations: list[float] = field(default_factory=list)
    probes: list[int] = field(default_factory=lambda: [0, 0])  # nprobe at the fused weight, and at any other
    tuned: list[float] = field(default_factory=lambda: [0, 0])  # the rows and the recall behind those
    crc32: list[int] = field(default_factory=list)


@dataclass
class SubIndex(Contents):
    fusion: Fusion
    store: VectorStore

    @classmethod
    def fit(
        cls, sample: Components, mixes: dict[str, Mix], key: str, window: float, rows: int, exact: bool
    ) -> SubIndex:
        """Return an empty subindex. Appearance and motion both get weight, so a query can ask for either."""
        fused = Fusion.fit(sample, mixes["fused"]).weights
        looks = {name: weight for name, weight in fused.items() if name in APPEARANCE}
        motion = 1 - sum(looks.values()) / sum(fused.values())
        stored = min(0.8, max(0.2, motion))
        shares = mixes.get("temporal", mixes["fused"]).weights
        shares = {name: share for name, share in shares.items() if name not in APPEARANCE} or {"drift": 1.0}
        weights = {
            name: total * share / sum(side.values())
            for total, side in ((1 - stored, looks), (stored, shares))
            for name, share in side.items()
        }
        fusion = Fusion.fit(sample, Mix(weights, False, mixes["fused"].fitted))
        vectors = fusion.weighted(sample)
        store = VectorStore.over(vectors[:0]) if exact else VectorStore.trained(vectors, rows)
        return cls(fusion, store, key=key, window=window, weights=weights, motion=motion, fitted=rows)

    @classmethod
    def read(cls, folder: Path, to_change: bool = False, device: str = "cpu") -> SubIndex:
        """Read a subindex. Unless it is to change, its vectors are mapped, so a query need not copy them."""
        try:
            contents, files = read_json(folder / _TABLE), [folder / _VECTORS, folder / _STATISTICS]
            checks = to_change or files[0].stat().st_size < _CHECKED_BYTES
            if checks and list(map(file_crc, files)) != contents["crc32"]:
                raise OSError
            store = VectorStore(
                faiss.read_index(str(files[0]), 0 if to_change else faiss.IO_FLAG_MMAP_IFC), device
            )
            return cls(Fusion(contents["weights"], safetensors.numpy.load_file(files[1])), store, **contents)
        except RuntimeError, OSError, KeyError, TypeError, safetensors.SafetensorError:
            raise TsslError(f"{folder} is missing or damaged; run `tssl index` again") from None

    def write(self, folder: Path) -> None:
        with (folder / _VECTORS).open("wb") as file:  # through Python, so that a full disk is an OSError
            faiss.write_index(self.store.index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]
        (folder / _STATISTICS).write_bytes(safetensors_bytes(self.fusion.statistics))
        self.crc32 = [file_crc(folder / name) for name in (_VECTORS, _STATISTICS)]
        table = {each.name: getattr(self, each.name) for each in fields(Contents)}
        write_json(folder / _TABLE, table, indent=None)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {video: position for position, video in enumerate(self.videos)}

    @cached_property
    def starts(self) -> np.ndarray:
        """Return each video's first row, followed by the number of rows."""
        return np.cumsum([0, *window_counts(np.array(self.durations), self.window)])

    def rows_of(self, video: str) -> np.ndarray:
        return np.arange(*self.starts[self.positions[video] :][:2])

    def rows_in(self, other: SubIndex, rows: np.ndarray) -> np.ndarray:
        """Return where another subindex of the same videos and windows has these rows."""
        videos = np.searchsorted(self.starts, rows, side="right") - 1
        return rows - self.starts[videos] + other.starts[[other.positions[self.videos[v]] for v in videos]]

    def hits(self, rows: np.ndarray, scores: np.ndarray, seconds: float = 0) -> list[Hit]:
        """Return the rows' videos, or the moments that start at their windows and last at least `seconds`."""
        videos = self.starts.searchsorted(rows, side="right") - 1
        columns = [[self.videos[video] for video in videos.tolist()], scores.tolist()]
        if self.window:
            starts = (rows - self.starts[videos]) * self.window / HOPS
            ends = np.minimum([self.durations[video] for video in videos], starts + max(self.window, seconds))
            columns += np.round([starts, ends], 3).tolist()
        return list(map(Hit, *columns, strict=True))

    def scales(self, motion: float | None) -> np.ndarray:
        """Return the factors by which a query is multiplied to give motion this share of the score."""
        looks = [name for name in self.weights if name in APPEARANCE]  # these come first
        motion, stored = self.motion if motion is None else motion, sum(map(self.weights.__getitem__, looks))
        scales = np.full(self.store.index.d, motion / (1 - stored), np.float32)
        scales[: sum(self.fusion.statistics[name].shape[1] for name in looks)] = (1 - motion) / stored
        return scales

    def fused(self, stored: np.ndarray, motion: float | None = None) -> np.ndarray:
        """Turn stored vectors into the fused feature, or into one in which motion has this share."""
        return stored * np.sqrt(self.scales(motion))

    def components(self, stored: np.ndarray) -> Components:
        """Return components that this subindex's statistics would turn into these stored vectors."""
        statistics = {name: self.fusion.statistics[name] for name in self.weights}
        parts = np.split(stored, np.cumsum([each.shape[1] for each in statistics.values()])[:-1], axis=1)
        return {
            name: mean + std * part
            for (name, (mean, std)), part in zip(statistics.items(), parts, strict=True)
        }

    def search(self, vectors: np.ndarray, k: int, motion: float | None) -> tuple[np.ndarray, np.ndarray]:
        return self.store.search(vectors * self.scales(motion), k, self.probes[motion is not None])

    def tune(self, recall: float) -> None:
        """Tune nprobe to a recall, unless the subindex is exact or has hardly changed since it was tuned."""
        rows, (before, reached) = len(self.store), self.tuned
        if self.store.lists and rows > 1 and (recall != reached or abs(rows - before) > 0.1 * before):
            own = np.random.default_rng(0).permutation(rows)[:_TUNING_QUERIES]
            scales = np.stack([self.scales(motion) for motion in (None, 0, 1)])
            nprobes = self.store.tuned_nprobes(scales[:, None] * self.store.vectors(own), own, recall)
            self.probes, self.tuned = [nprobes[0], max(nprobes)], [rows, recall]
