"""`tssl pretrain-masked` trains the image stream alone, and then both streams together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from tssl._core.artefact import PathLike
from tssl._core.locks import sole_writer
from tssl._core.settings import named_options
from tssl.bevt.model import MaskedModel
from tssl.bevt.settings import MaskedOptions, MaskedSettings
from tssl.bevt.targets import CODEBOOK, PRIMING_CROPS, choose_tokenizer, fit_codebook, sample_crops
from tssl.bevt.tasks import StreamObjective, TwoStreams
from tssl.bevt.tokenizer import Tokenizer
from tssl.datasets.table import Row, train_rows
from tssl.encoders.files import VIDEO_MODEL
from tssl.encoders.video.base import VideoBackbone
from tssl.encoders.video.loading import as_backbone
from tssl.engines.choice import float_engine
from tssl.temporal import samplers
from tssl.train.collection import Collection
from tssl.train.frames import TrainedEncoder
from tssl.train.loader import Loader, augmenter
from tssl.train.loop import Schedule, autocast, seeded
from tssl.train.run import FIRST_PHASE, TrainingRun
from tssl.train.start import Start, clip_window, data_fingerprint, enough_rows, sources_of
from tssl.train.trainable import unfuse_attention, write_encoder
from tssl.video.sources import Source, find_images, find_videos
from tssl.video.views import Augmentation

_WARM_UP = 10 / 150  # of the steps, as in the authors' configuration


class MaskedEncoder(TrainedEncoder):
    """`path` is the image stream and `video` the video model; each serves as `encoder=`."""

    @property
    def video(self) -> Path:
        return self.path / VIDEO_MODEL


def _schedule(objective: StreamObjective, epoch_clips: int, title: str) -> Schedule:
    schedule = Schedule.of(objective.settings, epoch_clips)
    schedule.warmup, schedule.measure_every = round(_WARM_UP * schedule.steps), 2 * schedule.measure_every
    schedule.clip_norm, schedule.title = objective.settings.clip_norm, title
    return schedule


@contextmanager
def make_streams(
    backbone: VideoBackbone,
    tokenizer: Tokenizer,
    clips: Collection,
    stills: Collection,
    settings: MaskedSettings,
    codebook: Path,
    resumes: bool = False,
) -> Iterator[TwoStreams]:
    window, device = clip_window(backbone, settings.window, clips.fps), tokenizer.device
    steps = settings.total_steps(samplers.epoch_clips(clips.train_lengths, window))
    for_images = settings.for_images(steps)
    tokenizer = replace(tokenizer, crops=steps * settings.batch * backbone.frames)
    with seeded(settings.seed):
        model = MaskedModel(backbone, tokenizer.vocabulary, settings.blocks).to(device)
    unfuse_attention(model, device)
    crop = augmenter(backbone.info.image_size, Augmentation(frame_crop=False), colour=False)
    with Loader(clips, crop, device) as clip_loader, Loader(stills, crop, device) as image_loader:
        crops = sample_crops(tokenizer, clip_loader, settings.seed)
        clips.progress.note(f"Preparing {tokenizer.vocabulary:,} tokens on {len(crops):,} crops.")
        fit_codebook(tokenizer, crops, settings.seed, codebook, resumes)
        crops = crops[:: -(-len(crops) // PRIMING_CROPS)].clone()
        tokens = tokenizer(crops)
        with autocast(device, settings):
            model.prime(crops, tokens)
        anchor, precision = None, "bf16" if settings.mixed_precision else "fp32"
        if backbone.has_cls and settings.anchor_weight:
            anchor = float_engine(
                backbone.image_encoder(), backbone.info.image_size, precision, device, tokenizer.crops
            )
        image = StreamObjective(tokenizer, anchor, 1, model, image_loader, for_images, window)
        video = StreamObjective(tokenizer, anchor, backbone.frames, model, clip_loader, settings, window)
        first_batch = (for_images.steps or 0) * settings.accumulate
        yield TwoStreams(model, image, video, settings.video_weight, first_batch)


def _train_phases(streams: TwoStreams, run: TrainingRun) -> tuple[dict[str, Any], ...]:
    """The first phase keeps its last checkpoint, so a run that resumes in the second passes it at once."""
    if (alone := _schedule(streams.image, 1, "Training on images")).steps:
        run.train(streams.image, replace(alone, saves_end=True), FIRST_PHASE)
    streams.model.inflate()
    return run.train(streams, _schedule(streams.video, streams.video.epoch_clips, "Training both streams"))


def _image_rows(images: PathLike | None, settings: MaskedSettings) -> tuple[list[Source], list[Row]]:
    sources, alone = [] if images is None else find_images(images), settings.for_images(settings.most_steps)
    both = replace(alone, steps=settings.most_steps + alone.most_steps)
    return sources, enough_rows([Row(source.id) for source in sources], both)


@named_options
@sole_writer
def pretrain_masked(
    videos: PathLike | list[Source],
    out: PathLike,
    *,
    dataset: PathLike | list[Row] | None = None,
    **options: Unpack[MaskedOptions],
) -> MaskedEncoder:
    """Train an image encoder and a video model by BEVT into `out`, or resume the run that is there.

    `backbone` is "swin" or "timesformer", and `images` is a folder to use in place of the videos' frames.
    `tokenizer` is DALL-E's encoder file, or a module from [image, 3, size, size] in [0, 1] to token maps.
    """
    settings = MaskedSettings.of(options)
    run = TrainingRun(out, "encoder", options)
    sources = find_videos(videos, run.progress)
    rows = enough_rows(train_rows(dataset, [source.id for source in sources], run.progress), settings)
    pictures, image_rows = _image_rows(options.get("images"), settings)
    start, own = Start.load(options, out), options.get("tokenizer")
    model = as_backbone(start.encoder, settings.frames)
    tokenizer, name = choose_tokenizer(own, model, settings, run.device, run.progress)
    identity = {"method": "masked", "start": start.spec.token_space(), "tokenizer": name}
    data = [data_fingerprint(rows, sources), data_fingerprint(image_rows, pictures)]
    if stored := run.stored_result(asdict(settings), identity, data, custom_code=callable(own)):
        return MaskedEncoder.of(run.folder, stored)

    run.begin(encoder=start.spec.encoder.name)
    (first_phase := run.folder / FIRST_PHASE).mkdir(exist_ok=True)
    clips = stills = Collection(sources_of(rows, sources), start.spec, run.folder, run.progress)
    clips.split(rows, settings.holdout)
    if pictures:
        stills = Collection(sources_of(image_rows, pictures), start.spec, first_phase, run.progress)
        stills.split(image_rows, settings.holdout, "images")
    codebook = run.folder / CODEBOOK
    with make_streams(model, tokenizer, clips, stills, settings, codebook, run.resumes) as streams:
        first, kept = _train_phases(streams, run)

    def write() -> str:
        (run.folder / VIDEO_MODEL).mkdir(exist_ok=True)
        write_encoder(run.folder / VIDEO_MODEL, model)
        return write_encoder(run.folder, model.image_encoder())

    results = {"first": first, "kept": kept, "skipped": stills.skipped | clips.skipped}
    return MaskedEncoder.of(run.folder, run.finish(write, **results, trained_on=clips.trained_on()))
