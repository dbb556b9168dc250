"""What the default recipe gains, with its controls. Three seeds; a rerun resumes.

python benchmarks/quality.py DATA --out FOLDER

DATA holds jhmdb/videos, jhmdb/split{1,2,3}.csv, weizmann and weizmann.csv.
"""

import csv
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from harness import parser, report, run_parts, seconds

import tssl
from tssl.datasets.table import Row, read_table
from tssl.evaluation.outcome import Outcome
from tssl.evaluation.protocol import make_protocol
from tssl.features.fusion import Mix
from tssl.features.readout import cache_components

HERE = Path(__file__).parent
SHOWN = ("r1", "linear_top1")


def cache_of(arguments: Namespace, name: str) -> tssl.FeatureCache:
    videos = arguments.data / ("jhmdb/videos" if name == "jhmdb" else name)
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
    """encoders and fits on the selection clips, by every 4th frame of view 0 and no head"""
    kinds = {
        "DINO, whole": {},
        "DINO, crop": {"fit": "crop"},
        "DINOv2, whole": {"encoder": "vit_small_patch14_dinov2.lvd142m"},
    }
    variants = {
        f"{name}, {f}": kind | {"feature": f} for name, kind in kinds.items() for f in ("static", "drift")
    }
    cache, table = cache_of(arguments, "jhmdb"), selection_table(arguments, scratch)
    show(arguments, cache, table, variants=variants, views=1, frame_step=4)


def jhmdb(arguments: Namespace, scratch: Path) -> None:
    """the three splits with a head each: every loss, and the controls"""
    cache = cache_of(arguments, "jhmdb")
    show(
        arguments,
        cache,
        splits(arguments),
        study="losses",
        variants={"temporal alone": {"feature": "temporal"}},
    )


def pooling(arguments: Namespace, scratch: Path) -> None:
    """R@1 / linear of features with no training, the mean of the three splits"""
    cache = cache_of(arguments, "jhmdb")
    protocols = [
        make_protocol(sorted(read_table(s), key=lambda row: row.video), s) for s in splits(arguments)
    ]
    blocks = cache_components(cache, protocols[0].video_ids, None)
    stored = [cache.tokens(video).astype(np.float32) for video in protocols[0].video_ids]
    blocks["spread"] = np.stack([video[:, 0].std(0) for video in stored])
    blocks["views"] = np.stack([video.mean((0, 1)) for video in stored])
    mixes = {"the mean over all views": {"views": 1.0}} | {
        f"static + {weight} {block}": {"static": 1.0, block: weight}
        for block in ("drift", "spread")
        for weight in (0.5, 1.0)
    }
    for name, weights in mixes.items():
        scores = [Outcome.of(blocks, Mix(weights), protocol).scores() for protocol in protocols]
        report(name, " / ".join(f"{fmean(score[m] for score in scores):.1f}" for m in SHOWN))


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
    tuned = tssl.pretrain_frames(arguments.data / "jhmdb/videos", arguments.out / "encoder", dataset=table)
    report("on unseen videos, before and after", f"{tuned.first['unseen']} {tuned.kept['unseen']}")
    encoders = {"DINO": {}, "stage one": {"encoder": str(tuned.path.absolute())}}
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


def int8(arguments: Namespace, scratch: Path) -> None:
    """Weizmann in int8 against the default cache, a head for each of three folds of people"""
    cache, grid = cache_of(arguments, "weizmann"), {"precision": ["fp32", "int8"]}
    show(arguments, cache, arguments.data / "weizmann.csv", grid=grid, folds=3)


def duration(arguments: Namespace, scratch: Path) -> None:
    """seconds on JHMDB split 1, from nothing but the cache"""
    cache, table = cache_of(arguments, "jhmdb"), splits(arguments)[0]
    report(
        "the default head",
        f"{seconds(lambda: tssl.pretrain_temporal(cache, scratch / 'head', dataset=table)):.0f}",
    )
    study = seconds(
        lambda: print(tssl.ablate(cache, table, scratch / "a", study="table2", seeds=1).markdown())
    )
    report("Table 2's study, one seed, with its extraction", f"{study:.0f}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("--out", type=Path, required=True, help="caches and heads are kept here")
    run_parts(
        options.parse_args(),
        recipe,
        tokens,
        jhmdb,
        pooling,
        weizmann,
        harm,
        stage_one,
        robustness,
        int8,
        duration,
    )
