"""Out-of-order frame localisation (Section 3) asks which frames of a clip were replaced by others."""

from typing import Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from tssl.metrics.classification import mean_average_precision
from tssl.temporal.samplers import CLIP_FRAMES
from tssl.temporal.settings import MAX_OUTLIERS, TemporalSettings
from tssl.temporal.tasks.base import PretextTask


def _distinct(rng: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """Return [row, count] different numbers below each row's size, in random order."""
    drawn = np.empty((len(sizes), count), np.int64)
    for column in range(count):
        value = rng.integers(sizes - column)
        for taken in np.sort(drawn[:, :column], axis=1).T:  # step over those already drawn
            value += value >= taken
        drawn[:, column] = value
    return drawn


class OutOfOrderFrames(PretextTask):
    name, score_names = "ofl", ("ap", "chance")

    def __init__(self, settings: TemporalSettings) -> None:
        self.settings, self.weight = settings, settings.ofl
        self.min_frames = CLIP_FRAMES + MAX_OUTLIERS + 2 * (settings.min_distance - 1)

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the clips of Algorithm 1, and the paper's M, which marks the frames that are replaced.

        The stride shrinks until 4 frames lie outside the clip. Replacements come from outside its span, so
        none is a frame of the in-order clip or lies between two, and none is used twice.
        """
        settings, outliers = self.settings, np.array(self.settings.outliers)
        if settings.clip_level:  # order verification: half of the clips are whole
            outliers = np.outer(np.maximum(outliers, 1), rng.random(len(lengths)) < 0.5)
        gap = settings.min_distance - 1
        widest = (lengths - 2 * gap - MAX_OUTLIERS - 1) // (CLIP_FRAMES - 1)
        strides = np.minimum(settings.stride or 1, widest)
        first = rng.integers(lengths - strides * (CLIP_FRAMES - 1))
        clips = first[:, None] + strides[:, None] * np.arange(CLIP_FRAMES)
        last = clips[:, -1]

        before = np.maximum(0, np.minimum(first, settings.max_distance) - gap)
        after = np.maximum(0, np.minimum(lengths - 1 - last, settings.max_distance) - gap)
        picks = _distinct(rng, before + after, MAX_OUTLIERS) - before[:, None]  # negative: before the clip
        replacements = picks + np.where(picks < 0, first[:, None] - gap, last[:, None] + gap + 1)

        rank = rng.random(clips.shape).argsort(axis=1)
        replaced = rank < rng.integers(outliers[0], outliers[1] + 1, len(clips))[:, None]
        chosen = np.take_along_axis(replacements, np.minimum(rank, MAX_OUTLIERS - 1), axis=1)
        return np.where(replaced, chosen, clips), replaced

    def output_layer(self, width: int) -> nn.Module:
        return nn.Linear(width, 1)

    def loss(self, layer: nn.Module, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the binary cross-entropy of Eq. 1, as a mean over the frames."""
        logits = layer(outputs)[..., 0]
        if self.settings.clip_level:
            logits, targets = logits.mean(1), targets.any(1)
        return F.binary_cross_entropy_with_logits(logits.float(), targets.float())

    def score(self, layer: nn.Module, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        logits, replaced = (x.cpu().numpy().reshape(-1, 1) for x in (layer(outputs).float(), targets))
        return {"ap": mean_average_precision(logits, replaced), "chance": 100 * replaced.mean()}

    def for_scoring(self) -> Self:
        """Every head is scored alike: with a stride of 4, and 0 to 4 outliers from within 64 frames."""
        return type(self)(TemporalSettings(stride=4))
