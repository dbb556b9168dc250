"""These functions verify, mend and compact a cache, and drop videos from it. Each is safe against a kill.

Parts never change: what is kept is first published in a new part, and only then is the old one removed.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tssl._core.artefact import PathLike
from tssl._core.errors import TsslError
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache import arrays
from tssl.cache.parts import SUSPECT, DamageError, Part, read_parts
from tssl.cache.reader import FeatureCache, read_spec
from tssl.cache.records import INCOMING, SETTINGS, Record, catalogue
from tssl.cache.spec import CacheSpec
from tssl.cache.writer import PART_BYTES, CacheWriter


@dataclass(frozen=True)
class Verification:
    videos: int
    damaged: list[str]  # video ids
    damaged_parts: list[str]  # if a part's table is damaged, its videos cannot be named

    @property
    def sound(self) -> bool:
        return not self.damaged_parts


def _parts(path: Path) -> tuple[CacheSpec, list[Part], list[Part]]:
    spec, _ = read_spec(path)
    return spec, *read_parts(path, spec.settings.views, spec.encoder.dim)


def verify(cache: PathLike, *, progress: Progress = SILENT) -> Verification:
    """Read everything, and check every checksum. The next extraction redoes what is damaged."""
    spec, parts, broken = _parts(path := Path(cache))
    if spec.settings.precision == "int8" and not spec.imported:
        arrays.read_model(path / SETTINGS)
    known = catalogue(record for part in parts for record in part.records)
    videos, names = set(), []
    for part in tracked(parts, "Verifying", "parts", progress):
        failing = [record for record in part.records if part.read_run(record) is None]
        if (failing or part in broken) and part.folder.exists():
            part.mark_suspect()
            names.append(part.name)
            videos |= {record.video for record in failing if record.frames and known.needs(record)}
    return Verification(len(known.videos), sorted(videos), names)


def _rewrite(spec: CacheSpec, parts: list[Part], wanted: Callable[[Record], bool], strict: bool) -> set[str]:
    """Replace parts by one part with their wanted, sound records. Return the videos of unsound records."""
    lost, seen = set(), set()
    with CacheWriter(parts[0].cache, spec) as writer:
        for part in parts:
            for record in filter(wanted, part.records):
                if not record.frames:
                    writer.put(record)
                elif (run := part.read_run(record)) is None:
                    if strict and part.folder.exists():
                        raise part.damage()
                    lost.add(record.video)
                elif (key := record._replace(row=0, part="")) not in seen:
                    seen.add(key)
                    writer.put(record, *run)
    for part in parts:
        part.remove()
    return lost


def mended(path: Path, progress: Progress) -> FeatureCache:
    """Open a cache, without the records that are known to be damaged."""
    marks = list((path / INCOMING).glob(f"*{SUSPECT}"))
    try:
        if not marks:
            return FeatureCache.open(path)
    except DamageError:
        pass
    spec, parts, broken = _parts(path)
    for part in parts:
        if part in broken or path / INCOMING / f"{part.name}{SUSPECT}" in marks:
            lost = _rewrite(spec, [part], lambda _: True, strict=False)
            progress.note(f"{part.folder} was damaged, so {len(lost) or 'its'} videos are extracted again.")
    for mark in marks:
        mark.unlink(missing_ok=True)
    return FeatureCache.open(path)


def compact(cache: PathLike | FeatureCache, *, progress: Progress = SILENT) -> FeatureCache:
    """Join small parts, and free the space of dropped and superseded tokens. Others may read and write."""
    cache = FeatureCache.open(cache)
    needs = cache.catalogue.needs
    groups: list[list[Part]] = [[]]
    size = 0
    for part in cache.parts.values():
        if part.size < PART_BYTES // 2 or not all(map(needs, part.records)):
            if size + part.size > PART_BYTES:
                groups, size = [*groups, []], 0
            groups[-1].append(part)
            size += part.size
    for group in tracked(groups, "Compacting", "parts", progress):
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
    with CacheWriter(cache.path, cache.spec) as writer:
        for video in dropped:
            writer.put(Record(video, known.revisions[video] + 1, ends=True))
    return dropped
