"""Videos and timelines get labels from the names of the classes alone, by way of the text stream."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
from scipy.special import log_softmax, softmax

from tssl._core.errors import SettingError
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.cache.spec import TextSpec
from tssl.cache.streams import TEXT
from tssl.datasets.labels import sorted_labels
from tssl.datasets.predictions import Predictions
from tssl.features.fusion import feature_mixes, fuse
from tssl.features.spans import WHOLE_VIDEO, Components, text_vectors
from tssl.features.steps import STEP_SECONDS, step_times
from tssl.features.windows import HOPS, MOMENT_SECONDS, window_counts
from tssl.features.words import Matcher, refined, window_vectors
from tssl.labelling.markov import viterbi
from tssl.labelling.timeline import interval_rows
from tssl.search.index import VideoIndex
from tssl.search.reuse import video_components
from tssl.temporal.head import Head

MAX_LABELS = 1000
TEMPERATURE = 1.25  # with it, the probabilities of JHMDB's names fit best
_USUAL_SECONDS = 8.0  # between two changes of a timeline


def checked_labels(labels: str | Sequence[str]) -> list[str]:
    """Return the labels in their order, without repeats. One text is a list with commas."""
    listed = labels.split(",") if isinstance(labels, str) else labels
    names = list(dict.fromkeys(filter(None, (" ".join(label.split()) for label in listed))))
    if not 2 <= len(names) <= MAX_LABELS:
        raise SettingError(
            f"labels must be 2 to {MAX_LABELS:,} names, as in 'walking,running'; got {len(names):,}"
        )
    if joined := next((name for name in names if "|" in name), None):
        raise SettingError(f"in a table, {joined!r} would be several labels; separate names by commas")
    sorted_labels(set(names), "--labels")
    return names


def _words(label: str) -> str:
    """Separate the words of a name such as "ApplyLipstick"."""
    return label if " " in label else re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", label)


@dataclass(frozen=True)
class Names:
    matcher: Matcher
    labels: list[str]
    wordings: list[np.ndarray]

    @classmethod
    def of(cls, matcher: Matcher, labels: list[str], progress: Progress = SILENT) -> Self:
        read = tracked(labels, "Reading the names", "names", progress)
        return cls(matcher, labels, [matcher.wordings(_words(label)) for label in read])

    @classmethod
    def for_cache(cls, cache: FeatureCache, labels: list[str], progress: Progress) -> Self:
        cache.reader(TEXT)  # without the stream, this says how to add it
        return cls.of(Matcher(cast(TextSpec, cache.spec.text), progress), labels, progress)

    def _plain_logits(self, vectors: np.ndarray) -> list[np.ndarray]:
        return [self.matcher.logits(wordings, wordings @ vectors.T) for wordings in self.wordings]

    def logits(self, vectors: np.ndarray, fused: np.ndarray) -> np.ndarray:
        """Return [video, label] logits from text vectors, refined as in a search."""
        return np.column_stack([refined(logits, fused) for logits in self._plain_logits(vectors)])

    def of_components(
        self, cache: FeatureCache, videos: list[str], head: Head | None, components: Components
    ) -> np.ndarray:
        """Return the logits of cached videos, whose components have been read."""
        tracks = map(cache.reader(TEXT).track, videos)
        vectors = np.concatenate([text_vectors(track, WHOLE_VIDEO) for track in tracks])
        return self.logits(vectors, fuse(components, feature_mixes(head, cache)["fused"]))

    def of_videos(self, videos: list[str], logits: np.ndarray) -> Predictions:
        chances = dict(zip(videos, softmax(logits / TEMPERATURE, axis=1), strict=True))
        return Predictions.of_videos(chances, self.labels, False, {})

    def timeline(self, windows: np.ndarray, window: float, duration: float) -> tuple[np.ndarray, np.ndarray]:
        """Return a video's class and logits at each step, from the text vectors of its windows."""
        nearest = np.round((step_times(duration) - window / 2) * HOPS / window).astype(int)
        logits = np.column_stack(self._plain_logits(windows)).take(nearest, axis=0, mode="clip") / TEMPERATURE
        change, classes = STEP_SECONDS / _USUAL_SECONDS, len(self.labels)
        transitions = np.log(np.where(np.eye(classes), 1 - change, change / (classes - 1)))
        return viterbi(log_softmax(logits, axis=1) * STEP_SECONDS * 2, transitions), logits

    def cached_timelines(
        self, cache: FeatureCache, videos: list[str], progress: Progress
    ) -> Iterator[tuple[str, float, np.ndarray, np.ndarray]]:
        """Yield each video with its duration and its timeline."""
        durations = cache.durations_by_video()
        for video in tracked(videos, "Labelling", "videos", progress):
            count = int(window_counts(np.array(durations[video]), MOMENT_SECONDS))
            windows = window_vectors(cache.reader(TEXT).track(video), MOMENT_SECONDS, count)
            yield video, durations[video], *self.timeline(windows, MOMENT_SECONDS, durations[video])

    def of_timelines(self, timelines: Iterable[tuple[str, float, np.ndarray, np.ndarray]]) -> Predictions:
        return Predictions([row for each in timelines for row in interval_rows(*each, self.labels)], {})


def label_cache(
    cache: FeatureCache, labels: list[str], head: Head | None, timeline: bool, progress: Progress
) -> Predictions:
    names, videos = Names.for_cache(cache.check_filled(), labels, progress), cache.video_ids
    if timeline:
        return names.of_timelines(names.cached_timelines(cache, videos, progress))
    components = video_components(cache, videos, head, progress)
    return names.of_videos(videos, names.of_components(cache, videos, head, components))


def label_index(index: VideoIndex, labels: list[str], timeline_of: str | None) -> Predictions:
    """Label all of an index's videos, or the timeline of one."""
    names = Names.of(index.matcher, labels)
    if timeline_of is not None:
        words, duration = index.text_moments, index.duration(timeline_of)
        windows = words.store.vectors(words.rows_of(timeline_of))
        return names.of_timelines([(timeline_of, duration, *names.timeline(windows, words.window, duration))])
    words, videos = index.text_videos, index.video_ids
    vectors = words.store.vectors(np.array([words.positions[video] for video in videos]))
    return names.of_videos(videos, names.logits(vectors, index.videos.fused(index.stored_vectors(videos))))
