"""`tssl discover` finds phases, idle time, clusters and odd videos without labels, and shows them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tssl._core.artefact import (
    PathLike,
    check_replaceable,
    claim_folder,
    existing_manifest,
    file_digest,
    head_of_run,
    write_file,
    write_manifest,
)
from tssl._core.errors import check_range
from tssl._core.launch import check_alone
from tssl._core.locks import sole_writer
from tssl._core.progress import SILENT, Progress
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import Row, by_video, csv_bytes, table_bytes
from tssl.features.fusion import feature_mixes, fuse
from tssl.features.readout import load_head
from tssl.features.steps import StepReader
from tssl.labelling.idle import idle_rows
from tssl.labelling.phases import find_phases, phase_examples
from tssl.labelling.videos import cluster_videos, oddness
from tssl.report import figures
from tssl.report.html import figure, image, strips, write_page
from tssl.search.reuse import video_components
from tssl.temporal.head import Head

PAGE, ODD = "report.html", 3.0
_PHASES, _MOST_CLUSTERS, _EXAMPLES, _ODDEST = 8, 200, 3, 6
_TABLES = ("phases.csv", "idle.csv", "videos.csv")


class VideoFacts(NamedTuple):
    video: str
    cluster: int
    outlier: float  # standard deviations from the usual video
    reason: str  # the measure in which it stands out most


@dataclass(frozen=True)
class Discovery:
    path: Path
    phases: list[Row]
    examples: dict[str, list[Row]]  # of each phase, the clearest first
    idle: list[Row]
    videos: list[VideoFacts]

    @property
    def oddest(self) -> list[VideoFacts]:
        return sorted(self.videos, key=lambda facts: -facts.outlier)[:_ODDEST]


def _seconds(rows: list[Row]) -> float:
    return sum(row.span[1] - row.span[0] for row in rows)


def _page(found: Discovery, cache: FeatureCache) -> Iterator[str]:
    total, clusters = _seconds(found.phases), dict[int, list[Row]]()
    for facts in sorted(found.videos, key=lambda facts: (facts.cluster, facts.outlier)):
        clusters.setdefault(facts.cluster, []).append(Row(facts.video))
    shown = [*found.examples.values(), *(rows[:_EXAMPLES] for rows in clusters.values())]
    pictures = strips(
        cache, [*(row for rows in shown for row in rows), *(Row(v.video) for v in found.oddest)]
    )

    def gallery(rows: list[Row], texts: list[str]) -> str:
        parts = (figure(pictures[row], text) for row, text in zip(rows, texts, strict=False))
        return f'<div class="gallery">{"".join(parts)}</div>'

    yield f"<p>{len(cache):,} videos, {total / 60:,.1f} minutes. Nothing here comes from a label.</p>"
    yield "<h2>Timelines</h2><p>A colour is a phase: a kind of stretch that recurs. A dark bar under it marks"
    yield f"idle time, in which nothing moves. That is {_seconds(found.idle) / total:.0%} of the time.</p>"
    idle = by_video(replace(row, label="idle") for row in found.idle)
    ribbons = {video: [rows, idle.get(video, [])] for video, rows in by_video(found.phases).items()}
    yield image(figures.ribbons(ribbons), "png", "the phases of each video")
    yield "<h2>Phases</h2><p>Each picture has the first, the middle and the last frame of an example.</p>"
    for label, rows in found.examples.items():
        own = [row for row in found.phases if row.label == label]
        yield f"<h3>{label} <small>{len(own):,}x, {_seconds(own) / total:.0%} of the time</small></h3>"
        yield gallery(rows, [f"{row.start:.1f} to {row.end:.1f} s · {row.video}" for row in rows])
    yield "<h2>The oddest videos</h2><p>The number is in standard deviations from the usual video, so one"
    yield f"under {ODD:g} is no surprise. A video's course is what happens in it, and in which order.</p>"
    texts = [f"{facts.outlier:.1f} in its {facts.reason} · {facts.video}" for facts in found.oddest]
    yield gallery([Row(facts.video) for facts in found.oddest], texts)
    yield "<h2>Clusters of videos</h2>"
    for number, rows in clusters.items():
        yield f"<h3>cluster {number} <small>{len(rows):,} videos</small></h3>"
        yield gallery(rows[:_EXAMPLES], [row.video for row in rows])


@sole_writer
def discover(
    cache: PathLike | FeatureCache,
    out: PathLike,
    head: PathLike | Head | None = None,
    *,
    clusters: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
) -> Discovery:
    """Write `phases.csv`, `idle.csv`, `videos.csv` and `report.html` into `out`.

    `clusters` is the number of phases, and of clusters of videos. A rerun replaces the tables, but one that
    you have edited only with `overwrite`.
    """
    check_alone("discover")
    check_range("clusters", 2 if clusters is None else clusters, 2, _MOST_CLUSTERS)
    check_range("seed", seed, 0)
    cache, out, head = (
        FeatureCache.open(cache).check_filled(),
        Path(out),
        load_head(head_of_run(cache, head), device),
    )
    written = (existing_manifest(out, "discovery") or {}).get("digests", [])
    for path in filter(Path.exists, (out / name for name in _TABLES)):
        check_replaceable(path, overwrite or file_digest(path) in written)
    ids, durations = cache.video_ids, cache.durations_by_video()
    steps = dict(StepReader.fit(cache, ids, head).read(cache, ids, progress))
    phases = find_phases(steps, durations, clusters or _PHASES, seed)
    idle = [idle_rows(cache, *video) for video in durations.items()]
    vectors = fuse(video_components(cache, ids, head, progress), feature_mixes(head, cache)["fused"])
    outliers, reasons = oddness(vectors, steps, cache.durations, list(map(_seconds, idle)))
    videos = list(
        map(
            VideoFacts,
            ids,
            cluster_videos(vectors, clusters, seed).tolist(),
            outliers.tolist(),
            reasons,
            strict=True,
        )
    )
    found = Discovery(
        out, phases, phase_examples(phases, _EXAMPLES), [row for rows in idle for row in rows], videos
    )

    claim_folder(out, "discovery")
    tables = (
        table_bytes(phases),
        table_bytes(found.idle, "video", "start", "end"),
        csv_bytes(VideoFacts._fields, videos),
    )
    for name, data in zip(_TABLES, tables, strict=True):
        write_file(out / name, data)
    made = {
        "tokens": cache.fingerprint(),
        "head": head and head.manifest["weights"],
        "clusters": clusters,
        "seed": seed,
    }
    write_manifest(out, "discovery", **made, digests=[file_digest(out / name) for name in _TABLES])
    write_page(out / PAGE, "tssl discover", _page(found, cache))
    return found
