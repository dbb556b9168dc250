"""What the default recipe gains, with its controls. Three seeds; a rerun resumes.

python benchmarks/quality.py DATA --out FOLDER

DATA holds jhmdb/videos, jhmdb/split{1,2,3}.csv, weizmann, weizmann.csv, jigsaws/videos and
jigsaws/intervals.csv.
"""

import csv
from argparse import Namespace
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from harness import ENCODER, parser, report, run_parts
from joblib import Parallel, delayed

import tssl
from tssl.ablation.studies import STUDIES
from tssl.datasets.protocol import Protocol
from tssl.datasets.table import Row, read_table
from tssl.encoders.info import DEFAULT_ENCODER, DEFAULT_IMAGE_SIZE
from tssl.evaluation.outcome import Outcome
from tssl.features.fusion import feature_mixes
from tssl.features.readout import span_components, tracks_for
from tssl.temporal.custom import NO_CODE
from tssl.train.temporal import train_head

HERE = Path(__file__).parent
SHOWN = ("r1", "linear_top1")
CONTROLS: dict[str, dict[str, Any]] = {
    "default": {},
    "without OFL and TSP": {"ofl": 0, "tsp": 0},
    "untrained": {"steps": 0},
    "shuffled frames": {"shuffle_frames": True},
    "the plain mix": STUDIES["streams"].variants["all streams, no transformer"] | {"steps": 0},
}


def cache_of(arguments: Namespace, name: str) -> tssl.FeatureCache:
    videos = arguments.data / (name if name == "weizmann" else f"{name}/videos")
    return tssl.extract(videos, arguments.out / name / "cache").cache


def splits(arguments: Namespace) -> list[Path]:
    return [arguments.data / f"jhmdb/split{number}.csv" for number in (1, 2, 3)]


def write_table(path: Path, rows: list[Row], *columns: str) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *([getattr(row, c) for c in columns] for row in rows)])
    return path


def selection_table(arguments: Namespace, scratch: Path) -> Path:
    """The 364 clips that are train in all three splits: the only ones that settings are chosen on."""
    first, *others = ([row for row in read_table(s) if row.split == "train"] for s in splits(arguments))
    rows = sorted(set(first).intersection(*others), key=lambda row: row.video)
    return write_table(scratch / "selection.csv", rows, "video", "label", "group")


def show(arguments: Namespace, cache: tssl.FeatureCache, tables: Any, **options: Any) -> None:
    print(tssl.ablate(cache, tables, arguments.out / "ablation", **options).markdown(), flush=True)


def recipe(arguments: Namespace, scratch: Path) -> None:
    """the settings around the default, on the selection clips"""
    show(
        arguments,
        cache_of(arguments, "jhmdb"),
        selection_table(arguments, scratch),
        config=HERE / "recipe.toml",
    )


def tokens(arguments: Namespace, scratch: Path) -> None:
    """encoders, sizes and precisions on the selection clips, with a read-out but no training"""
    variants = {
        "DINOv2, 196 px": {},
        "the same in fp32": {"precision": "fp32"},
        "DINOv2, 224 px": {"image_size": 224},
        "DINOv2, 168 px": {"image_size": 168},
        "DINO, 224 px": {"encoder": ENCODER, "image_size": 224},
    }
    cache, table = cache_of(arguments, "jhmdb"), selection_table(arguments, scratch)
    show(arguments, cache, table, variants=variants, views=1, steps=0, seeds=1)


def jhmdb(arguments: Namespace, scratch: Path) -> None:
    """the three splits with a head each: the default, and its controls"""
    show(arguments, cache_of(arguments, "jhmdb"), splits(arguments), variants=CONTROLS)


def streams(arguments: Namespace, scratch: Path) -> None:
    """what each stream and each part of the read-out adds, on the three splits with one seed"""
    show(arguments, cache_of(arguments, "jhmdb"), splits(arguments), study="streams", seeds=1)


def jigsaws(arguments: Namespace, scratch: Path) -> None:
    """R@1 / linear for the gesture of 2-second windows: each half of the surgeons queries the other"""
    cache, rows, spans = cache_of(arguments, "jigsaws"), [], {}
    with (arguments.data / "jigsaws/intervals.csv").open() as file:
        for interval in sorted(csv.DictReader(file), key=lambda interval: interval["video"]):
            for start in np.arange(float(interval["start"]), float(interval["end"]) - 1.5, 2.0):
                spans.setdefault(interval["video"], []).append((start, start + 2))
                rows.append(Row(interval["video"], interval["label"], "", interval["group"]))
    first_half = np.isin([row.group for row in rows], sorted({row.group for row in rows})[::2])

    def scores(name: str, seed: int, half: int) -> list[float]:
        gallery, out = first_half == half, arguments.out / f"jigsaws/{name}-{seed}-{half}"
        videos = list(
            {row.video: Row(row.video, group=row.video) for row in compress(rows, gallery)}.values()
        )
        head = train_head(cache, out, videos, NO_CODE, CONTROLS[name] | {"seed": seed})
        tracks = ((tracks_for(cache, video, head), np.array(own)) for video, own in spans.items())
        components, protocol = span_components(tracks, head), Protocol(rows, [(gallery, ~gallery)], "")
        outcome = Outcome.of(components, feature_mixes(head, cache)["fused"], protocol)
        return [outcome.scores()[metric] for metric in SHOWN]

    for name in ("default", "without OFL and TSP", "untrained"):
        runs = Parallel(-1)(delayed(scores)(name, seed, half) for seed in range(3) for half in range(2))
        seeds = np.reshape(runs, (3, 2, -1)).mean(1).T
        report(name, " / ".join(f"{row.mean():.1f} ± {row.std(ddof=1):.1f}" for row in seeds))


def weizmann(arguments: Namespace, scratch: Path) -> None:
    """leaving one person out; the head sees the clips of all but a held-out person, without labels"""
    show(arguments, cache_of(arguments, "weizmann"), arguments.data / "weizmann.csv")


def harm(arguments: Namespace, scratch: Path) -> None:
    """where appearance decides the class, and where there are few videos"""
    columns, cache = ("video", "label", "split", "group"), cache_of(arguments, "jhmdb")
    rows, by_source = read_table(splits(arguments)[0]), {}
    for row in rows:
        by_source.setdefault(row.group, []).append(row)
    print("Which source video a JHMDB clip was cut from (those with 5 clips or more):")
    sources = [
        Row(row.video, row.group, "test" if place % 2 else "train", row.video)
        for clips in by_source.values()
        if len(clips) >= 5
        for place, row in enumerate(clips)
    ]
    show(arguments, cache, write_table(scratch / "sources.csv", sources, *columns))

    print("Which person a Weizmann clip shows, leaving one action out:")
    people = [
        replace(row, label=row.group, group=row.label) for row in read_table(arguments.data / "weizmann.csv")
    ]
    show(
        arguments,
        cache_of(arguments, "weizmann"),
        write_table(scratch / "people.csv", people, "video", "label", "group"),
    )

    print("JHMDB split 1 with two train videos a class:")
    rng, few = np.random.default_rng(0), [row for row in rows if row.split == "test"]
    for label in sorted({row.label for row in rows}):
        candidates = [
            clips[0] for clips in by_source.values() if (clips[0].label, clips[0].split) == (label, "train")
        ]
        few += [candidates[place] for place in rng.permutation(len(candidates))[:2]]
    show(arguments, cache, write_table(scratch / "few.csv", few, *columns))


def stage_one(arguments: Namespace, scratch: Path) -> None:
    """JHMDB split 1 with and without stage one on its train videos; one view, to halve the extraction"""
    table = splits(arguments)[0]
    videos, start = (
        arguments.data / "jhmdb/videos",
        {"encoder": DEFAULT_ENCODER, "image_size": DEFAULT_IMAGE_SIZE},
    )
    tuned = tssl.pretrain_frames(videos, arguments.out / "encoder", dataset=table, **start)
    report("on unseen videos, before and after", f"{tuned.first['unseen']} {tuned.kept['unseen']}")
    encoders = {"DINOv2": {}, "stage one": {"encoder": str(tuned.path.absolute())}}
    variants = {
        f"{name}, {f}": e | {"feature": f} for name, e in encoders.items() for f in ("static", "fused")
    }
    show(arguments, cache_of(arguments, "jhmdb"), table, variants=variants, views=1)


def robustness(arguments: Namespace, scratch: Path) -> None:
    """R@1 and its relative drop at severity 3, on every third row of JHMDB split 1"""
    cache, table = cache_of(arguments, "jhmdb"), splits(arguments)[0]
    head = tssl.pretrain_temporal(cache, arguments.out / "jhmdb/head", dataset=table)
    some = write_table(scratch / "some.csv", read_table(table)[::3], "video", "label", "split", "group")
    for name, features in tssl.robustness(cache, some, arguments.out / "robustness", head).items():
        report(name, "; ".join(f"{f} {row['r1']:.1f} ({row['drop']:.1f}%)" for f, row in features.items()))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("--out", type=Path, required=True, help="caches and heads are kept here")
    run_parts(
        options.parse_args(),
        recipe,
        tokens,
        jhmdb,
        streams,
        jigsaws,
        weizmann,
        harm,
        stage_one,
        robustness,
    )
