"""Timelines, marked moments and discovery on long recordings. Three seeds.

python benchmarks/timelines.py DATA --out FOLDER

DATA holds jigsaws/videos, jigsaws/intervals.csv, robot and room. FOLDER may be that of quality.py.
"""

from argparse import Namespace
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from harness import cost, parser, report, run_parts
from joblib import Parallel, delayed
from quality import CONTROLS, cache_of
from sklearn.metrics import normalized_mutual_info_score

import tssl
from tssl._core.progress import SILENT
from tssl.cache.writer import CacheWriter, create_cache
from tssl.datasets.intervals import UNLABELLED, labels_at
from tssl.datasets.protocol import Protocol
from tssl.datasets.table import Row, by_video, read_table, table_bytes
from tssl.labelling.idle import MIN_SECONDS, idle_rows
from tssl.labelling.validation import Recordings, TimelineOutcome
from tssl.metrics.timelines import segments
from tssl.search.subindex import Hit
from tssl.temporal.custom import NO_CODE
from tssl.train.temporal import train_head
from tssl.video.sources import find_videos
from tssl.video.writer import write_video

SEEDS = range(3)
TUNED_ON = set("BDFH")  # the surgeons whose scores chose the settings


def gestures(arguments: Namespace) -> list[Row]:
    return read_table(arguments.data / "jigsaws/intervals.csv")


def spread(values: np.ndarray) -> str:
    """The mean and the standard deviation of [seed, score] values."""
    return " / ".join(f"{row.mean():.1f} ± {row.std(ddof=1):.1f}" for row in np.transpose(values))


def held_out(
    arguments: Namespace, control: str | None, seed: int, half: int, few: bool
) -> dict[str, list[float]]:
    """Score each surgeon of one half. The head has trained on the other half alone."""
    cache, rows = tssl.FeatureCache.open(arguments.out / "jigsaws/cache"), gestures(arguments)
    groups, videos = np.array([(row.group, row.video) for row in rows]).T
    for_head = np.isin(groups, np.unique(groups)[::2]) == half
    train = [Row(video, group=video) for video in np.unique(videos[for_head]).tolist()]
    out = arguments.out / f"jigsaws/{control}-{seed}-{half}"
    head = control and train_head(cache, out, train, NO_CODE, CONTROLS[control] | {"seed": seed})
    recordings, found = Recordings.read(cache, rows, head, (), SILENT), {}
    for surgeon in np.unique(groups[~for_head]).tolist():
        others = np.unique(videos[groups != surgeon])
        labelled = np.random.default_rng([seed, ord(surgeon)]).choice(others, 2, False) if few else others
        protocol = Protocol(rows, [(np.isin(videos, labelled), groups == surgeon)], "")
        found[surgeon] = list(TimelineOutcome.of(recordings, protocol, seed).scores().values())
    return found


def show_surgeons(arguments: Namespace, name: str, control: str | None, few: bool) -> None:
    cache_of(arguments, "jigsaws")
    runs = Parallel(-1)(delayed(held_out)(arguments, control, s, half, few) for s in SEEDS for half in (0, 1))
    seeds = [first | second for first, second in zip(runs[::2], runs[1::2], strict=True)]
    for some, surgeons in (("", seeds[0].keys()), (", surgeons not tuned on", seeds[0].keys() - TUNED_ON)):
        report(name + some, spread(np.mean([[scores[s] for s in surgeons] for scores in seeds], axis=1)))


def surgeons(arguments: Namespace, scratch: Path) -> None:
    """accuracy / edit / F1@10 / F1@25 / F1@50, leaving each surgeon out"""
    show_surgeons(arguments, "default", "default", few=False)


def few(arguments: Namespace, scratch: Path) -> None:
    """the same from two random recordings' labels; the other train recordings are unlabelled"""
    for control in ("default", "untrained", None):
        show_surgeons(arguments, control or "no head", control, few=True)


def whole_head(arguments: Namespace) -> tssl.Head:
    return tssl.pretrain_temporal(cache_of(arguments, "jigsaws"), arguments.out / "jigsaws/head")


def shared_seconds(marks: list[Row], start: float, end: float) -> Counter[str]:
    """How much of this time has each label."""
    return sum((Counter({r.label: max(0, min(r.end, end) - max(r.start, start))}) for r in marks), Counter())


def marked(arguments: Namespace, scratch: Path) -> None:
    """each gesture as a query: a hit among other surgeons is right if that gesture fills most of it"""
    index = tssl.build_index(cache_of(arguments, "jigsaws"), scratch / "index", whole_head(arguments))
    rows, marks = gestures(arguments), by_video(gestures(arguments))

    def filling(hit: Hit) -> str:
        shares = shared_seconds(marks[hit.video], hit.start, hit.end)
        shares[""] = hit.end - hit.start - shares.total()
        return shares.most_common(1)[0][0]

    def right(row: Row, **options: object) -> list[bool]:
        hits = index.retrieve(row.video, start=row.start, end=row.end, **options)
        return [filling(hit) == row.label for hit in hits if marks[hit.video][0].group != row.group]

    for name, motion in (("precision at 5", None), ("the same by the fused feature", index.moments.motion)):
        each = np.array([100 * np.mean(right(row, k=60, motion=motion)[:5]) for row in rows])
        untuned = each[[row.group not in TUNED_ON for row in rows]]
        report(name, f"{each.mean():.1f}; {untuned.mean():.1f} for the surgeons not tuned on")
    found = [right(row, k=None) for row in rows]
    there = [sum(other.label == row.label and other.group != row.group for other in rows) for row in rows]
    recall = np.mean(np.minimum(1, np.divide(list(map(sum, found)), there)))
    report(
        "--all, precision and recall",
        f"{100 * np.mean([np.mean(f) for f in found if f]):.0f}, {100 * recall:.0f}",
    )


def phases(arguments: Namespace, scratch: Path) -> None:
    """NMI of six discovered phases with the six gestures, over all labelled frames"""
    cache, marks, head = cache_of(arguments, "jigsaws"), by_video(gestures(arguments)), whole_head(arguments)
    durations = cache.durations_by_video()

    def frames(rows: list[Row]) -> np.ndarray:
        classes, own = sorted({row.label for row in rows}), by_video(rows)
        return np.concatenate(
            [labels_at(own[v], classes, np.arange(0.01, durations[v], 1 / 30)) for v in marks]
        )

    def nmi(rows: list[Row]) -> float:
        truth = frames(gestures(arguments))
        return normalized_mutual_info_score(truth[truth != UNLABELLED], frames(rows)[truth != UNLABELLED])

    sixths = ((v, enumerate(pairwise(np.linspace(0, length, 7)))) for v, length in durations.items())
    report(
        "equal parts",
        f"{nmi([Row(v, str(n), start=a, end=b) for v, parts in sixths for n, (a, b) in parts]):.3f}",
    )
    scores = [nmi(tssl.discover(cache, scratch / "found", head, clusters=6, seed=s).phases) for s in SEEDS]
    report("discover", f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}")


def like_jigsaws(arguments: Namespace, videos: Path, name: str) -> tssl.FeatureCache:
    return tssl.extract(videos, arguments.out / name, like=arguments.out / "jigsaws/cache", views=1).cache


def planted(arguments: Namespace, scratch: Path) -> None:
    """robot episodes that are cut short, frozen for 4 s or reversed: their ranks, and the pauses' ends"""
    rng, pauses, folder = np.random.default_rng(0), {}, arguments.out / "planted"
    sources = find_videos(arguments.data / "robot")
    for number, source in enumerate(sources):
        frames = [frame.pixels for frame in tssl.read_frames(source.path)]
        first = round(rng.uniform(0.3, 0.5) * len(frames))
        versions = {"whole": frames}
        if number % 3 == 0:
            versions |= {
                "short": frames[: round(rng.uniform(0.4, 0.7) * len(frames))],
                "reversed": frames[::-1],
            }
            versions["frozen"] = frames[:first] + frames[first : first + 1] * 120 + frames[first:][:-120]
            pauses[f"frozen/{source.id}"] = first / 30, first / 30 + 4
        for kind, pixels in versions.items():
            if not (path := folder / "videos" / kind / source.id).exists():
                write_video(path, pixels, 30)
    cache, kinds = (
        like_jigsaws(arguments, folder / "videos", "planted/cache"),
        ("short", "frozen", "reversed"),
    )
    chosen = [source.id for source in sources[::3]]
    trials = [dict(zip(np.roll(chosen, n).tolist(), kinds, strict=False)) for n in range(len(chosen))]
    for changes in trials + [{video: kinds[n % 3]} for n, video in enumerate(chosen)]:
        ids = [f"{changes.get(source.id, 'whole')}/{source.id}" for source in sources]
        found = tssl.discover(tssl.FeatureCache(cache.path, ids), scratch / "found").videos
        order = [facts.video for facts in sorted(found, key=lambda facts: -facts.outlier)]
        report("ranks", ", ".join(f"{kind} {order.index(f'{kind}/{v}') + 1}" for v, kind in changes.items()))
    for video, pause in pauses.items():
        idle = idle_rows(cache, video, cache.durations_by_video()[video])
        report(
            f"a pause from {pause[0]:.1f} to {pause[1]:.1f} s",
            ", ".join(f"{r.start:.1f} to {r.end:.1f}" for r in idle),
        )


def still_stretches(path: Path) -> list[tuple[float, float]]:
    """The reference: under 0.3% of the pixels change by 15 grey levels in 0.4 s, once light is evened out."""
    frames = list(tssl.read_frames(path, fps=10))
    greys = np.stack([cv2.blur(frame.pixels.mean(2, dtype=np.float32), (5, 5)) for frame in frames])
    greys *= greys.mean() / np.median(greys, axis=(1, 2), keepdims=True)
    still = np.pad((np.abs(greys[4:] - greys[:-4]) > 15).mean((1, 2)) < 0.003, 2, "edge")
    return [
        (a / 10, b / 10)
        for idle, a, b in zip(*segments(still), strict=True)
        if idle and b - a >= 10 * MIN_SECONDS
    ]


def idle(arguments: Namespace, scratch: Path) -> None:
    """idle stretches in the room, beside those that differences of pixels give"""
    cache = like_jigsaws(arguments, arguments.data / "room", "room")
    for video, duration in cache.durations_by_video().items():
        for name, spans in (
            ("pixels", still_stretches(cache.source(video))),
            ("tssl", [r.span for r in idle_rows(cache, video, duration)]),
        ):
            report(f"{video}, {name}", ", ".join(f"{a:.1f} to {b:.1f}" for a, b in spans))


def calibration(arguments: Namespace, scratch: Path) -> None:
    """the mean score of intervals against the share of their time that is right, on four other surgeons"""
    cache, rows = cache_of(arguments, "jigsaws"), gestures(arguments)
    (table := scratch / "half.csv").write_bytes(table_bytes([row for row in rows if row.group in TUNED_ON]))
    model, marks = tssl.fit(cache, table, scratch / "model", whole_head(arguments)), by_video(rows)
    found = []
    for row in tssl.classify(cache, model).rows:
        shared = shared_seconds(marks[row.video], row.start, row.end)
        if marks[row.video][0].group not in TUNED_ON:
            found.append((row.score, shared[row.label], shared.total()))
    scores, right, marked_time = np.transpose(found)
    for low, high in pairwise((0, 0.5, 0.7, 0.85, 1)):
        if time := marked_time[own := (scores > low) & (scores <= high)].sum():
            report(
                f"{own.sum()} intervals",
                f"{scores[own] @ marked_time[own] / time:.2f} against {right[own].sum() / time:.2f}",
            )


def new_video(arguments: Namespace, scratch: Path) -> None:
    """seconds of `classify` on video files, against extracting them with the same engine"""
    cache, table = cache_of(arguments, "jigsaws"), arguments.data / "jigsaws/intervals.csv"
    model = tssl.fit(cache, table, scratch / "model", whole_head(arguments), folds=0)
    (videos := scratch / "some.txt").write_text("\n".join(str(cache.source(v)) for v in cache.video_ids[::6]))
    extracting, _ = cost("extract", videos, "--out", scratch / "cache", "--like", cache.path, "--views", "1")
    ours, _ = cost("classify", videos, "--model", model.path, "--out", scratch / "labels.csv")
    report("classify", f"{ours:.0f} against {extracting:.0f}: {ours / extracting:.2f}x")


def tenfold(cache: tssl.FeatureCache, rows: list[Row], folder: Path) -> None:
    """Write a cache in which each recording is ten times as long, and its table."""
    create_cache(folder / "cache", replace(cache.spec, imported=True), [])
    durations = cache.durations_by_video()
    with CacheWriter(folder / "cache", replace(cache.spec, imported=True)) as writer:
        for video, duration in durations.items():
            for name, (stored, times) in cache.tracks(video).items():
                writer.begin(video, 0, 0, str(cache.source(video)), "", cache.digest(video), name)
                for turn in range(10):
                    writer.add(video, stored[:], times + turn * duration, turn == 9, name)
    shifted = ((row, turn * durations[row.video]) for row in rows for turn in range(10))
    longer = [
        replace(row, start=row.start + by, end=by + min(row.end, durations[row.video])) for row, by in shifted
    ]
    (folder / "table.csv").write_bytes(table_bytes(longer))


def scale(arguments: Namespace, scratch: Path) -> None:
    """seconds and peak MB of the commands on JIGSAWS's 34 minutes, and on recordings ten times as long"""
    cache, head = cache_of(arguments, "jigsaws"), ("--head", whole_head(arguments).path)
    tenfold(cache, gestures(arguments), scratch)
    inputs = (
        (cache.path, arguments.data / "jigsaws/intervals.csv"),
        (scratch / "cache", scratch / "table.csv"),
    )
    costs = []
    for number, (path, table) in enumerate(inputs):
        model = scratch / f"model{number}"
        costs.append(
            {
                "fit --folds 0": cost("fit", path, "--dataset", table, *head, "--out", model, "--folds", "0"),
                "classify": cost("classify", path, "--model", model),
                "discover": cost("discover", path, *head, "--out", scratch / f"found{number}"),
            }
        )
    for name in costs[0]:
        (short, small), (long, large) = (each[name] for each in costs)
        report(name, f"{short:.1f} to {long:.1f} s: {long / short:.1f}x; {small:.0f} to {large:.0f} MB")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("--out", type=Path, required=True, help="caches and heads are kept here")
    run_parts(
        options.parse_args(), surgeons, few, marked, phases, planted, idle, calibration, new_video, scale
    )
