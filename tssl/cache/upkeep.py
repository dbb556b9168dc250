"""These functions verify, mend and compact a cache, and drop videos from it. Each is safe against a kill.

Parts never change: what is kept is first published in a new part, and only then is the old one removed.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tssl._core.artefact import PathLike, located
from tssl._core.errors import TsslError
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache import arrays
from tssl.cache.parts import SUSPECT, Part, read_parts
from tssl.cache.reader import FeatureCache, read_spec
from tssl.cache.records import INCOMING, SETTINGS, Record, catalogue
from tssl.cache.spec import CacheSpec
from tssl.cache.stream_reader import StreamReader
from tssl.cache.streams import TEXT, TOKENS
from tssl.cache.writer import PART_BYTES, CacheWriter


@dataclass(frozen=True)
class Verification:
    videos: int
    damaged: list[str]  # video ids
    damaged_parts: list[str]  # if a part's table is damaged, its videos cannot be named

    @property
    def sound(self) -> bool:
        return not (self.damaged_parts or self.damaged)


def verify(cache: PathLike, *, progress: Progress = SILENT) -> Verification:
    """Read everything, and check every checksum. The next extraction redoes what is damaged."""
    spec, _ = read_spec(path := located(cache, "cache"))
    if spec.has_int8_model:
        arrays.read_model(path / SETTINGS)
    if spec.text and spec.for_text.has_int8_model:
        arrays.read_model(path / SETTINGS / TEXT)
    parts, known = [], {}
    for name, stream in reversed(spec.streams.items()):  # tokens first, since a writer publishes them last
        parts += (own := read_parts(path, stream)[0])
        known[name] = catalogue(record for part in own for record in part.records)
    videos, names = set(), []
    for part in tracked(parts, "Verifying", "parts", progress):
        failing = [record for record in part.records if part.read_run(record) is None]
        if (failing or not part.is_whole()) and part.folder.exists():
            part.mark_suspect()
            names.append(part.name)
            videos |= {
                record.video for record in failing if record.frames and known[part.stream.name].needs(record)
            }
    held = [{(video, stored.source.digest) for video, stored in k.videos.items()} for k in known.values()]
    videos |= {video for video, _ in held[0] - set.intersection(*held)}  # these lack one of their streams
    return Verification(len(held[0]), sorted(videos), names)


def _rewrite(spec: CacheSpec, parts: list[Part], wanted: Callable[[Record], bool], strict: bool) -> set[str]:
    """Replace parts by one part with their wanted, sound records. Return the videos of unsound records."""
    lost, seen = set(), set()
    with CacheWriter(parts[0].cache, spec) as writer:
        for part in parts:
            for record in filter(wanted, part.records):
                if not record.frames:
                    writer.put(record, stream=part.stream.name)
                elif (run := part.read_run(record)) is None:
                    if strict and part.folder.exists():
                        raise part.damage()
                    lost.add(record.video)
                elif (key := record._replace(row=0, part="")) not in seen:
                    seen.add(key)
                    writer.put(record, *run, stream=part.stream.name)
    for part in parts:
        part.remove()
    return lost


def mended(path: Path, progress: Progress) -> FeatureCache:
    """Open a cache, without the records that are known to be damaged."""
    spec, marks = read_spec(path)[0], list((path / INCOMING).glob(f"*{SUSPECT}"))
    for stream in spec.streams.values():
        parts, broken = read_parts(path, stream)
        for part in parts:
            if part in broken or path / INCOMING / f"{part.name}{SUSPECT}" in marks:
                lost = _rewrite(spec, [part], lambda _: True, strict=False)
                progress.note(
                    f"{part.folder} was damaged, so {len(lost) or 'its'} videos are extracted again."
                )
    for mark in marks:
        mark.unlink(missing_ok=True)
    return FeatureCache.open(path)


def stream_readers(cache: FeatureCache) -> dict[str, StreamReader]:
    """Return a reader of all that each stream holds, whether or not the other streams have those videos."""
    streams = cache.spec.streams
    return {name: cache if name == TOKENS else StreamReader(cache.path, streams[name]) for name in streams}


def compact(cache: PathLike | FeatureCache, *, progress: Progress = SILENT) -> FeatureCache:
    """Join small parts, and free the space of dropped and superseded rows. Others may read and write."""
    cache = FeatureCache.open(cache)
    for reader in stream_readers(cache).values():
        needs = reader.catalogue.needs
        groups: list[list[Part]] = [[]]
        size = 0
        for part in reader.parts.values():
            if part.size < PART_BYTES // 2 or not all(map(needs, part.records)):
                if size + part.size > PART_BYTES:
                    groups, size = [*groups, []], 0
                groups[-1].append(part)
                size += part.size
        for group in tracked(groups, f"Compacting {reader.stream.name}", "parts", progress):
            if len(group) > 1 or not all(needs(record) for part in group for record in part.records):
                _rewrite(cache.spec, group, needs, strict=True)
    return FeatureCache.open(cache.path)


def drop(cache: PathLike | FeatureCache, videos: Iterable[str] = (), *, missing: bool = False) -> list[str]:
    """Remove the named videos, and with `missing` those whose source is gone. Return the removed ids."""
    cache = FeatureCache.open(cache)
    named = {videos} if isinstance(videos, str) else set(videos)
    known = cache.catalogue
    cache.positions(named - known.unfinished.keys() - known.dropped.keys())  # refuses an id that never was
    gone = {video for video in cache.video_ids if missing and not os.path.exists(cache.source(video))}
    if gone and len(gone) == len(cache):
        raise TsslError(
            f"every video of {cache.path} is missing, such as {cache.source(min(gone))}; if the folder has "
            "moved, run `tssl extract` on its new path"
        )
    dropped = sorted(video for video in named | gone if video in known.videos or video in known.unfinished)
    for name, reader in reversed(stream_readers(cache).items()):  # tokens first, so that readers miss nothing
        revisions = reader.catalogue.revisions
        with CacheWriter(cache.path, cache.spec) as writer:
            for video in filter(revisions.__contains__, dropped):
                writer.put(Record(video, revisions[video] + 1, ends=True), stream=name)
    return dropped
