"""`tssl run` and `tssl demo` chain the stages."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from tssl._core.artefact import PathLike, differences, discard, existing_manifest, read_json, write_json
from tssl._core.errors import SettingError, TsslError
from tssl._core.launch import check_alone
from tssl._core.locks import sole_writer
from tssl._core.progress import SILENT
from tssl._core.settings import given, named_options
from tssl.cache.reader import read_spec
from tssl.cache.records import SETTINGS
from tssl.cache.spec import CacheOptions, ExtractSettings
from tssl.datasets.protocol import make_protocol
from tssl.datasets.table import match_rows, train_rows
from tssl.encoders.files import METADATA, trained_on, video_model
from tssl.encoders.info import DEFAULT_ENCODER, DEFAULT_IMAGE_SIZE, DINO
from tssl.extraction.extract import extract
from tssl.extraction.filling import Extraction
from tssl.report.evaluate import evaluate
from tssl.report.html import check_target
from tssl.report.page import write_report
from tssl.search.build import build_index
from tssl.search.index import VideoIndex
from tssl.temporal.custom import NO_CODE
from tssl.temporal.head import Head
from tssl.temporal.settings import READOUT_FIELDS, TemporalOptions, TemporalSettings
from tssl.train.run import TrainingRun
from tssl.train.settings import FrameSettings
from tssl.train.temporal import train_head
from tssl.video.sources import Source, find_videos
from tssl.video.synthetic import synthetic_clips

if TYPE_CHECKING:
    from tssl.train.frames import TrainedEncoder

SCORES, REPORT = "scores.json", "report.html"


class RunOptions(TemporalOptions, CacheOptions, total=False):
    pretrain_frames: bool
    encoder_steps: int | None


@dataclass(frozen=True)
class Run:
    extraction: Extraction
    head: Head
    index: VideoIndex
    scores: dict[str, Any] | None  # as from `evaluate`, if there was a table
    encoder: "TrainedEncoder | None"  # if stage one ran  # noqa: UP037


def _leak(folder: Path, weights: str, sources: list[Source], dataset: PathLike | None) -> str | None:
    """Say how many of the table's held-out videos the encoder in `folder` trained on, if there are any."""
    learned = set(trained_on(str(folder.absolute()), weights))
    seen = {video for video, known in read_json(folder / METADATA).items() if known["digest"] in learned}
    rows = [] if dataset is None else match_rows(dataset, [source.id for source in sources], SILENT)
    count = sum(row.split in ("val", "test") and row.video in seen for row in rows)
    return f"{folder} trained on {count:,} videos that {dataset} holds out" if count else None


def _stage_one(
    sources: list[Source], out: Path, dataset: PathLike | None, options: dict[str, Any]
) -> TrainedEncoder:
    """Train the encoder. The cache depends on it, so a finished one stays unless it saw held-out videos."""
    from tssl.train.frames import TrainedEncoder, train_encoder
    from tssl.train.start import Start

    chosen = {name: options[name] for name in ("preset", "seed") if name in options}
    settings, folder = FrameSettings.of(chosen | {"steps": options.get("encoder_steps")}), out / "encoder"
    options, ids = options | {"fit": None, "follow_data": True}, [source.id for source in sources]
    if not (stored := existing_manifest(folder, "encoder")) and existing_manifest(out / "cache", "cache"):
        raise TsslError(f"{out} was made without --pretrain-frames; choose a new folder")
    usual = stored["encoder"] == DEFAULT_ENCODER if stored else options.get("preset") != "paper"
    if usual and not options.get("encoder"):  # start from what a run without stage one would extract with
        options |= {"encoder": DEFAULT_ENCODER, "image_size": options.get("image_size") or DEFAULT_IMAGE_SIZE}
    if stored and stored["weights"]:
        start = Start.load(options, folder).spec.token_space()
        wanted = {"start": start, "epochs": settings.epochs, "steps": settings.steps}
        if found := differences(stored | stored["asked"], wanted):
            raise TsslError(f"{folder} was trained with {found}; keep its settings, or choose a new folder")
        if not (leak := _leak(folder, stored["weights"], sources, dataset)):
            options.get("progress", SILENT).note(f"{folder} is already trained.")
            return TrainedEncoder.of(folder, stored)
        if not options.get("overwrite"):
            raise TsslError(f"{leak}; choose a new folder, or train and extract again with --overwrite")
        discard(*(out / name for name in (SCORES, REPORT, "index", "head", "cache", "encoder")))
    return train_encoder(sources, folder, train_rows(dataset, ids, SILENT), settings, options)


@named_options
@sole_writer
def run(
    videos: PathLike, out: PathLike, *, dataset: PathLike | None = None, **options: Unpack[RunOptions]
) -> Run:
    """Make `out/cache`, `head`, `index` and `report.html`, and with a table `scores.json`. A rerun resumes.

    The head is trained again when its videos have changed; a head with other settings is replaced only with
    `overwrite`. With `pretrain_frames`, stage one first trains `out/encoder` for `encoder_steps`.
    """
    # Whatever can be refused is refused before the hours of extraction.
    check_alone("run")
    if options.get("encoder_steps") is not None and not options.get("pretrain_frames"):
        raise SettingError("encoder-steps is for stage one; add --pretrain-frames")
    if video_model(name := os.fspath(options.get("encoder") or "")):
        raise SettingError(
            f"{name} is a video model, which needs no head; use extract, then evaluate or index"
        )
    out, asked = Path(out), TemporalSettings.for_cache(options, True)
    sources = find_videos(videos, options.get("progress", SILENT))
    if dataset is not None:
        make_protocol(match_rows(dataset, [source.id for source in sources], SILENT), dataset)
    if (out / SCORES).exists() and not (out / "cache").exists():
        raise TsslError(f"{out / SCORES} exists and is not from a run; move it, or choose another folder")
    check_target(out / REPORT)
    existing_manifest(out / "index", "index")
    if (stored := existing_manifest(out / "head", "head")) and stored["weights"]:
        has_flow = (out / "cache" / SETTINGS).exists() and read_spec(out / "cache")[0].settings.flow
        asked = TemporalSettings.for_cache(options, has_flow or bool(options.get("flow")))
        training = {name: value for name, value in vars(asked).items() if name not in READOUT_FIELDS}
        TrainingRun(out / "head", "head", options).contradicts(stored, training | NO_CODE.names())
    # An existing cache keeps its encoder, so one from an earlier stage one is reused without being named.
    inherits = not (options.get("pretrain_frames") or options.get("encoder"))
    if inherits and (out / "cache" / SETTINGS).exists() and (out / "encoder" / METADATA).exists():
        spec, _ = read_spec(out / "cache")
        if leak := _leak(out / "encoder", spec.encoder.weights, sources, dataset):
            raise TsslError(f"{leak}; choose a new folder, or add --pretrain-frames --overwrite")

    everything: dict[str, Any] = {**options}
    how = {name: value for name, value in everything.items() if name in ("device", "progress")}
    # `seed` is for training. The views keep theirs, so that another seed needs no new cache.
    tokens = {name: everything[name] for name in CacheOptions.__optional_keys__ - {"seed"} if name in options}
    ExtractSettings.of(given(tokens))  # refuse bad values before stage one
    encoder = _stage_one(sources, out, dataset, everything) if options.get("pretrain_frames") else None
    tokens["encoder"] = encoder or options.get("encoder")
    if not (asked.motion or (out / "cache" / SETTINGS).exists()):  # a head of tokens needs every frame
        paper = {"encoder": DINO} if options.get("preset") == "paper" else {}
        tokens = {"flow": False} | paper | given(tokens)
    extraction = extract(sources, out / "cache", **how, **tokens)
    discard(out / SCORES, out / REPORT)  # results must not outlive their head and tokens
    cache, scores = extraction.cache.check_filled(), None
    rows = None if dataset is None else train_rows(dataset, cache.video_ids, SILENT)
    head = train_head(cache, out / "head", rows, NO_CODE, everything | {"follow_data": True})
    index = build_index(cache, out / "index", head, **how)
    if dataset is None:
        write_report(out / REPORT, cache, head, index)
    else:
        write_json(out / SCORES, scores := evaluate(cache, dataset, head, report=out / REPORT, **how))
    return Run(extraction, head, index, scores, encoder)


@named_options
def demo(out: PathLike = "tssl-demo", **options: Unpack[RunOptions]) -> Run:
    """Call `run` on generated clips, which are small enough for a few minutes on two cores."""
    clips, progress = synthetic_clips(Path(out, "synthetic")), options.get("progress", SILENT)
    progress.note("The clips are synthetic: their six classes look alike and differ only in motion.")
    options.setdefault("image_size", 98)
    return run(clips / "videos", out, dataset=clips / "dataset.csv", **options)
