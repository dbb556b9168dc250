"""`tssl classify` labels videos by names, or with a model from `fit` or `finetune`, and writes them out."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, cast

from tssl._core.artefact import PathLike, check_replaceable, head_of_run, is_kind, read_manifest, write_file
from tssl._core.errors import SettingError, check_choice
from tssl._core.progress import SILENT, Progress
from tssl.cache.reader import FeatureCache, cache_among
from tssl.cache.spec import TokenOptions
from tssl.datasets.predictions import Predictions
from tssl.datasets.table import Row, by_video, table_bytes
from tssl.features.readout import load_head
from tssl.labelling.model import Model, on_cache
from tssl.labelling.names import checked_labels, label_cache
from tssl.temporal.head import Head
from tssl.video.sources import Source


def _stamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def subtitles(rows: list[Row]) -> bytes:
    """Return one video's intervals as WebVTT."""
    cues = (f"{_stamp(r.span[0])} --> {_stamp(r.span[1])}\n{escape(r.label, quote=False)}\n" for r in rows)
    return "\n".join(["WEBVTT\n", *cues]).encode()


def _subtitle_files(rows: list[Row], folder: Path) -> dict[Path, bytes]:
    """Name each file as its video, which is where players look. Videos of one stem keep their suffixes."""
    videos = by_video(rows)
    paths = {v: folder.joinpath(*(part for part in v.split("/") if part.strip("."))) for v in videos}
    stems = Counter(path.with_suffix(".vtt") for path in paths.values())
    return {
        plain if stems[plain := path.with_suffix(".vtt")] == 1 else Path(f"{path}.vtt"): subtitles(
            videos[video]
        )
        for video, path in paths.items()
    }


def _finetuned(
    videos: PathLike | FeatureCache, model: PathLike, device: str, progress: Progress
) -> Predictions:
    from tssl.train.classifier import Classifier

    if (cache := cache_among(videos)) is None:
        return Classifier.load(model, device).predict(cast("PathLike", videos), progress)
    cache.check_filled()  # such a model reads pixels, so it needs the videos
    return Classifier.load(model, device).predict(
        [Source(v, cache.source(v)) for v in cache.video_ids], progress
    )


def _settings_for(head: Head | None, text_model: PathLike | None) -> dict[str, Any]:
    """Return the settings under which videos get the text stream, and the streams that a head reads."""
    manifest = head.manifest if head else {}
    stored = manifest.get("spec", {}).get("settings", {})
    kept = (*TokenOptions.__annotations__, "flow", "moving", "adaptive")
    text = {"text": True, "text_model": text_model or (manifest.get("text") or {}).get("name")}
    return {name: stored[name] for name in kept if name in stored} | text


def _check_choice_of_model(model: PathLike | None, for_names: bool, pictures: bool) -> None:
    if model is None:
        return
    if for_names:
        raise SettingError(
            "labels, head, timeline and text-model are for names alone; leave them or model out"
        )
    if pictures and (is_kind(model, "classifier") or not read_manifest(Path(model), "model").get("timeline")):
        raise SettingError(f"vtt and ribbons are for timelines, and {Path(model)} labels whole videos")


def classify(
    videos: PathLike | FeatureCache,
    model: PathLike | Model | None = None,
    out: PathLike | None = None,
    *,
    labels: str | Sequence[str] | None = None,
    head: PathLike | Head | None = None,
    timeline: bool = False,
    text_model: PathLike | None = None,
    vtt: PathLike | None = None,
    ribbons: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
) -> Predictions:
    """Label a cache or videos. `out` is a CSV, `vtt` a folder for subtitles, and `ribbons` a PNG to write.

    Give a `model`, or else `labels`, whose names are compared with the text stream. Those label whole videos,
    which a `head` improves, or with `timeline` each moment. Videos get that stream from `text_model`.
    """
    if model is None and labels is None:
        raise SettingError("give a model from `tssl fit` with --model, or names with --labels 'a,b,c'")
    for_names = labels is not None or bool(head or timeline or text_model)
    _check_choice_of_model(model, for_names, bool(vtt or ribbons))
    check_choice("the suffix of ribbons", Path(ribbons or "a.png").suffix.lower(), (".png",))
    for path in filter(None, (out, ribbons)):  # a table may hold corrections, and is refused before the work
        check_replaceable(Path(path), overwrite)
    if model is None:
        names, loaded = checked_labels(labels or ()), load_head(head_of_run(videos, head), device)
        timeline = timeline or bool(vtt or ribbons)
        label = partial(label_cache, labels=names, head=loaded, timeline=timeline, progress=progress)
        found = on_cache(videos, label, device, progress, **_settings_for(loaded, text_model))
    elif is_kind(model, "classifier"):
        found = _finetuned(videos, model, device, progress)
    else:
        found = (model if isinstance(model, Model) else Model.load(model, device=device)).predict(
            videos, progress
        )
    files = {Path(out): table_bytes(found.rows, "label")} if out else {}
    if ribbons:
        from tssl.report import figures

        files[Path(ribbons)] = figures.ribbons(
            {video: [rows] for video, rows in by_video(found.rows).items()}
        )
    for path, data in (files | (_subtitle_files(found.rows, Path(vtt)) if vtt else {})).items():
        check_replaceable(path, overwrite, data)
        write_file(path, data)
    return found
