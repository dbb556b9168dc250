"""The guide says where each command stands in `--help`, shows it in use, and names what comes after it."""

import shlex
from collections.abc import Mapping
from string import Formatter
from typing import Any, NamedTuple


class Entry(NamedTuple):
    example: str
    following: str  # a command or a sentence, in which {name} stands for the value of an option


JOBS = {
    "Start here": {
        "run": Entry("run my_videos --out out", "tssl serve --index {out}"),
        "demo": Entry("demo", "tssl serve --index {out}"),
        "serve": Entry(
            "serve --index out", "to use any marks outside the page, give their table to `tssl fit`"
        ),
    },
    "Search": {
        "retrieve": Entry("retrieve clip.mp4 --index out -k 5", "tssl serve --index {index}"),
        "duplicates": Entry("duplicates out", "after deleting files, run tssl drop {cache} --missing"),
        "index": Entry("index cache --head head --out index", "tssl serve --index {out}"),
    },
    "Label": {
        "fit": Entry(
            "fit out --dataset marks.csv --out model", "tssl classify {cache} --model {out} --out labels.csv"
        ),
        "classify": Entry(
            "classify out --model model --out labels.csv",
            "correct the rows that --out writes, and give them to `tssl fit`",
        ),
        "discover": Entry(
            "discover out --out found",
            "rename the phases in {out}/phases.csv, and give that table to `tssl fit`",
        ),
        "cut": Entry("cut out --dataset labels.csv --out clips", "tssl run {out} --out clips-run"),
        "propagate masks": Entry(
            "propagate masks clip.mp4 --first mask.png --out masks", "watch the videos in {out}"
        ),
        "propagate pose": Entry(
            "propagate pose clip.mp4 --first joints.json --out pose", "watch the videos in {out}"
        ),
    },
    "Train": {
        "pretrain-temporal": Entry(
            "pretrain-temporal cache --out head", "tssl index {cache} --head {out} --out index"
        ),
        "pretrain-frames": Entry(
            "pretrain-frames my_videos --out encoder", "tssl run {videos} --encoder {out} --out out"
        ),
        "pretrain-joint": Entry(
            "pretrain-joint my_videos --out model",
            "tssl extract {videos} --encoder {out} --no-flow --out cache",
        ),
        "pretrain-masked": Entry(
            "pretrain-masked my_videos --out bevt", "tssl extract {videos} --encoder {out}/video --out cache"
        ),
        "finetune": Entry(
            "finetune my_videos --dataset table.csv --out tuned", "tssl classify {videos} --model {out}"
        ),
    },
    "Measure": {
        "dataset": Entry(
            "dataset folders my_videos --out table.csv", "tssl run my_videos --dataset {out} --out out"
        ),
        "evaluate": Entry(
            "evaluate out --dataset table.csv", "tssl ablate {cache} --dataset {dataset} --study losses"
        ),
        "ablate": Entry(
            "ablate out --dataset table.csv --grid layers=1,3 --folds 3",
            "train the best variant with `tssl pretrain-temporal` and --set",
        ),
        "robustness": Entry(
            "robustness out --dataset table.csv --kind jpeg",
            "try another --severity, or another --head on the same --out",
        ),
    },
    "Keep a cache": {
        "extract": Entry("extract my_videos --out cache", "tssl pretrain-temporal {out} --out head"),
        "import": Entry("import features.h5 --out cache --fps 25", "tssl pretrain-temporal {out} --out head"),
        "export": Entry("export out --out vectors.parquet", "read {out} with h5py, NumPy or PyArrow"),
        "info": Entry("info out", "tssl verify {cache}"),
        "verify": Entry("verify out", "tssl compact {cache}"),
        "drop": Entry(
            "drop out --missing", "run `tssl index` again, and free the space with tssl compact {cache}"
        ),
        "compact": Entry("compact out", "tssl info {cache}"),
    },
}
COMMANDS = {name: (job, entry) for job, entries in JOBS.items() for name, entry in entries.items()}


def next_step(name: str, values: Mapping[str, Any]) -> str:
    following = COMMANDS[name][1].following
    wanted = (field for _, field, _, _ in Formatter().parse(following) if field)
    return "Next: " + following.format_map({field: shlex.quote(str(values[field])) for field in wanted})
