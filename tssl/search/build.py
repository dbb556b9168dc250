"""`tssl index` makes an index, or brings one up to date with its cache.

The manifest names the folders in use. New ones are filled beside them, so the old index answers meanwhile.
"""

from __future__ import annotations  # signatures name `Head`, which is too slow to import here

import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import compress, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tssl._core.artefact import (
    PathLike,
    SaveTimer,
    claim_folder,
    fingerprint,
    new_folder,
    read_manifest,
    write_json,
    write_manifest,
)
from tssl._core.errors import TsslError, check_range
from tssl._core.progress import SILENT, Phase, Progress
from tssl._core.settings import given
from tssl.cache import arrays
from tssl.cache.reader import FeatureCache
from tssl.cache.records import SETTINGS
from tssl.cache.streams import Tracks
from tssl.encoders.files import local_files
from tssl.features.fusion import MIN_VIDEOS_TO_STANDARDISE, feature_mixes
from tssl.features.readout import load_head, span_components, tracks_for
from tssl.features.spans import Components, joined
from tssl.features.windows import window_counts, window_spans
from tssl.search import store
from tssl.search.index import ENCODER, HEAD, SOURCES, VideoIndex
from tssl.search.subindex import SubIndex

if TYPE_CHECKING:
    from tssl.temporal.head import Head

DEFAULTS = {"window": 2.0, "recall": 0.95, "exact": False}
_VIDEOS_AT_ONCE = 64
_MAX_WINDOWS_A_FRAME = 200
_OWN_FOLDER = re.compile(r"(videos|moments|model)-[0-9a-f]{16}")


def _head_key(head: Head | None) -> Any:
    return head and [head.manifest["weights"], head.manifest["settings"]]


@dataclass
class SubIndexBuilder:
    cache: FeatureCache
    head: Head | None
    window_seconds: float
    exact: bool
    progress: Progress

    def __post_init__(self) -> None:
        self.counts = window_counts(self.cache.durations, self.window_seconds)
        self.rows = int(self.counts.sum())
        if self.rows > _MAX_WINDOWS_A_FRAME * self.cache.frame_counts.sum():
            raise TsslError(
                f"the frames of {self.cache.path} are too sparse for such windows; raise --window"
            )
        self.exact = self.exact or self.rows <= store.MAX_EXACT
        settings = self.cache.fingerprint([])
        self.key = fingerprint([settings, _head_key(self.head), self.window_seconds, self.exact])

    def serves(self, subindex: SubIndex) -> bool:
        """Return whether a subindex can be updated. It is refitted once its rows have doubled or halved."""
        fitted = subindex.fitted
        if self.exact and self.head is not None and self.head.fitted:  # nothing in it depends on the rows
            return subindex.key == self.key
        similar = fitted / 2 < self.rows < 2 * fitted and fitted >= MIN_VIDEOS_TO_STANDARDISE
        return subindex.key == self.key and (similar or (self.rows == fitted and self.current(subindex)))

    def _kept(self, subindex: SubIndex) -> np.ndarray:
        stored = self.cache.catalogue.videos
        pairs = zip(subindex.videos, subindex.digests, strict=True)
        kept = [video in stored and stored[video].source.digest == digest for video, digest in pairs]
        return np.array(kept, bool)

    def current(self, subindex: SubIndex) -> bool:
        return len(subindex.videos) == len(self.cache) and bool(self._kept(subindex).all())

    def _components(self, videos: list[str]) -> Iterator[tuple[list[str], Components]]:
        def rows(group: list[str]) -> Iterator[tuple[Tracks, np.ndarray]]:
            for video, count in zip(group, self.counts[self.cache.positions(group)], strict=True):
                yield (
                    tracks_for(self.cache, video, self.head),
                    window_spans(0, self.window_seconds, np.arange(count)),
                )

        # A group depends only on where it starts, so a resumed build has the same batches and rounds alike.
        ends, cuts = np.append(0, np.cumsum(self.counts[self.cache.positions(videos)])), [0]
        while (start := cuts[-1]) < len(videos):
            full = int(np.searchsorted(ends, ends[start] + 16 * _VIDEOS_AT_ONCE))
            cuts.append(min(full, start + _VIDEOS_AT_ONCE, len(videos)))
        label = "Indexing moments" if self.window_seconds else "Indexing"
        with Phase(self.progress, label, "videos", len(videos)) as phase:
            for start, stop in pairwise(cuts):
                group = videos[start:stop]
                yield group, span_components(rows(group), self.head)
                phase.advance(len(group))

    def _add(self, subindex: SubIndex, videos: list[str], components: Components) -> None:
        subindex.store.add(subindex.fusion.weighted(components))
        subindex.videos += videos
        subindex.digests += map(self.cache.digest, videos)
        subindex.durations += self.cache.durations[self.cache.positions(videos)].tolist()

    def build(
        self, subindex: SubIndex | None = None, save: Callable[[SubIndex], object] = lambda _: None
    ) -> SubIndex:
        """Remove the videos that have left the cache, and add the new ones. `save` is called now and then."""
        if subindex is not None and not (kept := self._kept(subindex)).all():
            counts = window_counts(np.array(subindex.durations), self.window_seconds)
            subindex.store.keep(np.repeat(kept, counts))
            for name in ("videos", "digests", "durations"):
                setattr(subindex, name, list(compress(getattr(subindex, name), kept)))
        # Videos are added in a scattered order, so that the first rows are a fair sample.
        wanted = sorted(set(self.cache.video_ids) - set(subindex.videos if subindex else ()), key=fingerprint)
        stream, sample = self._components(wanted), []
        if subindex is None:
            for group, components in stream:
                sample.append((group, components))
                if sum(len(components["static"]) for _, components in sample) >= store.TRAINING_ROWS:
                    break
            first = joined([components for _, components in sample])
            mixes = feature_mixes(self.head, self.cache)
            subindex = SubIndex.fit(first, mixes, self.key, self.window_seconds, self.rows, self.exact)
            self._add(subindex, [video for group, _ in sample for video in group], first)
            del sample, first
        timer = SaveTimer()
        for group, components in stream:
            self._add(subindex, group, components)
            timer.save_if_due(partial(save, subindex))
        return subindex


def _write_model(out: Path, cache: FeatureCache, head: Head | None, rebuild: bool, progress: Progress) -> str:
    """Store what a file query needs: the head, and the encoder unless the hub has it. Return the folder."""
    spec = cache.spec
    name = f"model-{fingerprint([cache.fingerprint([]), cache.trials, _head_key(head)])}"
    if (out / name).exists() and not rebuild:
        return name
    with new_folder(out / name) as folder:
        if head is not None:
            head.copy_to(folder / HEAD)
        if spec.settings.precision == "int8" and not spec.imported:
            arrays.write_model(folder, arrays.read_model(cache.path / SETTINGS))
        elif Path(spec.encoder.name).is_absolute() and not spec.imported:
            if (files := local_files(spec.encoder.name)) and files.digest() == spec.encoder.weights:
                files.copy_to(folder / ENCODER)
            else:
                progress.note(
                    f"The encoder {spec.encoder.name} is gone or has changed, so only ids can be queried."
                )
        shutil.rmtree(out / name, ignore_errors=True)
    return name


def build_index(
    cache: PathLike | FeatureCache,
    out: PathLike,
    head: PathLike | Head | None = None,
    *,
    window: float | None = None,
    recall: float | None = None,
    exact: bool | None = None,
    rebuild: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
) -> VideoIndex:
    """Index a cache's videos, and their windows of `window` seconds (0 for none).

    An index at `out` gains and loses videos as the cache has, and keeps the settings that are left out,
    and its head unless it is rebuilt.
    """
    cache, out, head = FeatureCache.open(cache).check_filled(), Path(out), load_head(head, device)
    check_range("window", window or 1, 0.2, 3600)
    check_range("recall", 1 if recall is None else recall, 0.5, 1)
    claim_folder(out, "index", options=DEFAULTS, layers={}, building={})
    stored = read_manifest(out, "index")
    options = stored["options"] | given({"window": window, "recall": recall, "exact": exact})
    if head is None and not rebuild and (kept := out / stored.get("model", "") / HEAD).exists():
        head = load_head(kept, device)
    if head is not None:
        head.check_fits(cache.spec, cache.path)

    def commit(**changes: Any) -> None:
        stored.update(changes)
        write_manifest(out, "index", **stored)
        used = {stored.get("model"), *stored["layers"].values(), *stored["building"].values()}
        for path in out.iterdir():
            if _OWN_FOLDER.fullmatch(path.name) and path.name not in used:
                shutil.rmtree(path, ignore_errors=True)

    def save(kind: str, subindex: SubIndex) -> str:
        with new_folder(out / (name := f"{kind}-{uuid.uuid4().hex[:16]}")) as folder:
            subindex.write(folder)
        commit(building=stored["building"] | {kind: name})
        return name

    def update(kind: str, builder: SubIndexBuilder) -> str:
        subindex, name = None, ""
        finished = None if rebuild else stored["layers"].get(kind)
        for name in filter(None, [stored["building"].get(kind), finished]):
            with suppress(TsslError):
                if builder.serves(found := SubIndex.read(out / name, to_change=True)):
                    subindex = found
                    break
        unchanged = subindex is not None and builder.current(subindex) and list(subindex.tuned)
        subindex = builder.build(subindex, partial(save, kind))
        subindex.tune(options["recall"])
        return name if unchanged == subindex.tuned else save(kind, subindex)

    windows = {"videos": 0.0} | ({"moments": float(options["window"])} if options["window"] else {})
    folders = {
        kind: update(kind, SubIndexBuilder(cache, head, size, options["exact"], progress))
        for kind, size in windows.items()
    }
    sources = {video: revision.source.path for video, revision in cache.catalogue.videos.items()}
    write_json(out / SOURCES, sources, indent=None)
    model = _write_model(out, cache, head, rebuild, progress)
    commit(options=options, layers=folders, building={}, model=model, **asdict(cache.spec))
    return VideoIndex(out, head, device, progress)
