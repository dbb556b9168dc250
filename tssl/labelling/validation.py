"""These functions train timeline models on a table's folds, and score them on the intervals held out."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, starmap
from typing import Any, NamedTuple, Self

import numpy as np
from joblib import Parallel, delayed

from tssl._core.artefact import PathLike, fingerprint
from tssl._core.errors import SettingError
from tssl._core.limits import TRAINER_BYTES, worker_count
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.datasets.intervals import UNLABELLED, filled_intervals, labels_at
from tssl.datasets.protocol import Protocol
from tssl.datasets.table import Row, by_video, has_intervals, match_rows
from tssl.features.fusion import APPEARANCE
from tssl.features.steps import STEP_SECONDS, StepReader, step_times
from tssl.labelling.timeline import TimelineModel, interval_rows
from tssl.metrics import classification
from tssl.metrics.timelines import timeline_scores
from tssl.temporal.head import Head

SCORED_FPS = 30
_LOGIT_FRAMES = 7  # about one for each step
_STEPS_FOR_PROCESSES = 3000  # with fewer, starting them takes longer than they save
_UNLABELLED_SECONDS = 3600  # recordings without labels are read until they make up this much


def labelled_rows(
    cache: FeatureCache,
    table: PathLike,
    progress: Progress,
    background: bool = False,
    needs_splits: bool = True,
) -> list[Row]:
    """Return a table's rows for a cache. Intervals are checked against the lengths of their videos."""
    rows = match_rows(table, cache.video_ids, progress, needs_splits)
    if has_intervals(rows):
        return filled_intervals(rows, table, cache.durations_by_video(), background)
    if background:
        raise SettingError(f"background is for intervals, and {table} has no `start` and `end`; leave it out")
    return rows


@dataclass(frozen=True)
class Recordings:
    """These are the steps of a table's videos, and of some others that a model can learn from unlabelled."""

    reader: StepReader
    steps: dict[str, np.ndarray]
    durations: dict[str, float]
    classes: list[str]

    @classmethod
    def read(
        cls,
        cache: FeatureCache,
        rows: Sequence[Row],
        head: Head | None,
        withheld: Collection[str],
        progress: Progress,
    ) -> Self:
        """The axes are fitted to all of these but test and val videos. `withheld` videos are not read."""
        durations, listed = cache.durations_by_video(), by_video(rows)
        copies = {cache.digest(video) for video in (*listed, *withheld)}
        others = sorted((video for video in durations if cache.digest(video) not in copies), key=fingerprint)
        others = others[: 1 + np.searchsorted(np.cumsum([durations[v] for v in others]), _UNLABELLED_SECONDS)]
        train = [video for video, own in listed.items() if own[0].split in ("train", "")]
        reader = StepReader.fit(cache, train + others, head)
        steps = dict(reader.read(cache, [*listed, *others], progress))
        return cls(reader, steps, durations, sorted({row.label for row in rows}))

    def of_feature(self, feature: str) -> Self:
        """Keep the components of a feature, or all that are "headless". Drift has the same as static."""
        left_out = {"fused": (), "temporal": APPEARANCE, "headless": ("order", "change")}.get(feature)
        names = np.array(self.reader.components)
        kept = names == "static" if left_out is None else ~np.isin(names, left_out)
        return replace(self, steps={video: steps[:, kept] for video, steps in self.steps.items()})

    def models(
        self,
        folds: list[tuple[list[Row], Collection[str]]],
        seed: int,
        progress: Progress,
        jobs: int | None = None,
    ) -> list[TimelineModel]:
        """Train a model for each fold, which is its intervals and the query videos that it must not read.

        A model also learns from the unmarked time of all other recordings. `jobs` models train at a time.
        """

        def call(rows: list[Row], queries: Collection[str]) -> Any:
            marked = by_video(rows)
            videos = [video for video in self.steps if video in marked or video not in queries]
            marks = [
                labels_at(marked.get(v, []), self.classes, step_times(self.durations[v])) for v in videos
            ]
            return delayed(TimelineModel.train)(
                [self.steps[v] for v in videos], marks, len(self.classes), seed
            )

        pays = len(folds) > 2 and sum(map(len, self.steps.values())) > _STEPS_FOR_PROCESSES
        parallel = Parallel(
            jobs or (min(worker_count(TRAINER_BYTES), len(folds)) if pays else 1), return_as="generator"
        )
        trained = parallel(starmap(call, folds))
        return [
            model for _, model in zip(tracked(folds, "Training", "models", progress), trained, strict=True)
        ]


def fold_rows(protocol: Protocol) -> list[tuple[list[Row], Collection[str]]]:
    """Return each fold's train intervals and its query videos."""
    rows = protocol.rows
    return [(list(compress(rows, train)), by_video(compress(rows, held))) for train, held in protocol.folds]


class HeldOut(NamedTuple):
    """This is one video's held-out intervals, and what a model makes of the video."""

    truth: list[Row]
    predicted: list[Row]
    true_frames: np.ndarray  # of labelled time alone, as are the next two
    predicted_frames: np.ndarray
    logits: np.ndarray  # of every `_LOGIT_FRAMES`-th frame

    @classmethod
    def of(
        cls, truth: list[Row], classes: list[str], duration: float, timeline: np.ndarray, logits: np.ndarray
    ) -> Self:
        times = (np.arange(len(timeline) * STEP_SECONDS * SCORED_FPS - 0.5) + 0.5) / SCORED_FPS
        frames = labels_at(truth, classes, times)
        steps = (times[frames != UNLABELLED] / STEP_SECONDS).astype(int)
        predicted = interval_rows(truth[0].video, duration, timeline, logits, classes)
        return cls(
            truth, predicted, frames[frames != UNLABELLED], timeline[steps], logits[steps[::_LOGIT_FRAMES]]
        )


@dataclass(frozen=True)
class TimelineOutcome:
    classes: list[str]
    videos: list[HeldOut]

    @classmethod
    def of(
        cls,
        recordings: Recordings,
        protocol: Protocol,
        seed: int = 0,
        progress: Progress = SILENT,
        jobs: int | None = None,
    ) -> Self:
        return cls.of_models(
            recordings, protocol, recordings.models(fold_rows(protocol), seed, progress, jobs)
        )

    @classmethod
    def of_models(cls, recordings: Recordings, protocol: Protocol, models: list[TimelineModel]) -> Self:
        classes, videos = recordings.classes, []
        for model, (_, is_query) in zip(models, protocol.folds, strict=True):
            for video, truth in by_video(compress(protocol.rows, is_query)).items():
                found = model(recordings.steps[video])
                videos.append(HeldOut.of(truth, classes, recordings.durations[video], *found))
        return cls(classes, videos)

    @cached_property
    def _scores(self) -> dict[str, np.ndarray]:
        each = [timeline_scores(video.predicted_frames, video.true_frames) for video in self.videos]
        return {name: np.array([scores[name] for scores in each]) for name in each[0]}

    @cached_property
    def groups(self) -> np.ndarray:
        return np.array([video.truth[0].group for video in self.videos])

    def _means(self, times: np.ndarray) -> np.ndarray:
        """Average each score over a group's videos, then over groups. A video counts so many `times`."""
        sizes = Counter(self.groups.tolist())
        weights = times / [sizes[group] for group in self.groups.tolist()]
        return np.stack(list(self._scores.values())) @ weights / weights.sum()

    def mean(self, metric: str, times: np.ndarray) -> float:
        return self._means(times)[list(self._scores).index(metric)]

    def scores(self) -> dict[str, float]:
        return dict(zip(self._scores, self._means(np.ones(len(self.videos))).tolist(), strict=True))

    def intervals(self) -> dict[str, list[float]]:
        ranges = classification.interval(self._means, self.groups, len(self.videos))
        return dict(zip(self._scores, ranges.tolist(), strict=True))

    def by_group(self) -> dict[str, dict[str, float]]:
        return {
            group: dict(zip(self._scores, self._means(self.groups == group).tolist(), strict=True))
            for group in np.unique(self.groups).tolist()
        }

    def _confusion(self) -> np.ndarray:
        frames = np.zeros((len(self.classes),) * 2)
        for video in self.videos:
            np.add.at(frames, (video.true_frames, video.predicted_frames), 1)
        return frames / SCORED_FPS

    def confusion(self) -> list[list[int]]:
        """Return whole seconds as [true class][predicted class]."""
        return self._confusion().round().astype(int).tolist()

    def by_class(self) -> dict[str, dict[str, Any]]:
        """Return how much of each class's time is found, and how much of the time given to it is right."""
        seconds, counts = (
            self._confusion(),
            Counter(row.label for video in self.videos for row in video.truth),
        )
        found = 100 * seconds.diagonal() / np.maximum([seconds.sum(1), seconds.sum(0)], 1e-9)
        return {
            label: {"queries": counts[label], "recall": recall, "precision": precision}
            for label, recall, precision in zip(self.classes, *found.tolist(), strict=True)
            if counts[label]
        }

    def temperature(self) -> float:
        logits = np.concatenate([video.logits for video in self.videos])
        labels = np.concatenate([video.true_frames[::_LOGIT_FRAMES] for video in self.videos])
        truth = labels[:, None] == np.arange(len(self.classes))
        return classification.fitted_temperature(logits, truth, False, sum(len(v.truth) for v in self.videos))
