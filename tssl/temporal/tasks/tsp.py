"""Time-varying skiprate prediction (Section 3) asks how far apart the consecutive frames of a clip are."""

from dataclasses import replace
from typing import Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from tssl.temporal.samplers import CLIP_FRAMES, span_frames
from tssl.temporal.settings import TemporalSettings
from tssl.temporal.tasks.base import PretextTask


class Skiprates(PretextTask):
    name, score_names, needs_steady_rate = "tsp", ("top1", "chance"), True

    def __init__(self, settings: TemporalSettings) -> None:
        self.settings, self.weight, self.skips = settings, settings.tsp, np.array(settings.skips or (), int)
        # A video must hold the longest clip, or the large skips would be rarer than the small ones.
        self.min_frames = span_frames(int(self.skips.max(initial=1)))

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return clips, and the class of each of their 7 skips. At clip level, a clip has one skip."""
        shape = len(lengths), CLIP_FRAMES - 1
        classes = rng.integers(len(self.skips), size=(len(lengths), 1) if self.settings.clip_level else shape)
        classes = np.broadcast_to(classes, shape).copy()
        offsets = np.pad(np.cumsum(self.skips[classes], axis=1), ((0, 0), (1, 0)))
        return rng.integers(lengths - offsets[:, -1])[:, None] + offsets, classes

    def output_layer(self, width: int) -> nn.Module:
        return nn.Linear(width, len(self.skips))

    def loss(self, layer: nn.Module, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return L_TSP, the cross-entropy of a linear layer on the differences of consecutive outputs."""
        if self.settings.clip_level:
            return F.cross_entropy(layer(outputs.mean(1)).float(), targets[:, 0])
        return F.cross_entropy(layer(outputs.diff(dim=1)).float().flatten(0, 1), targets.flatten())

    def score(self, layer: nn.Module, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        guesses, classes = (x.cpu().numpy().ravel() for x in (layer(outputs.diff(dim=1)).argmax(-1), targets))
        commonest = np.bincount(classes).max() / len(classes)
        return {"top1": 100 * (guesses == classes).mean(), "chance": 100 * commonest}

    def for_scoring(self) -> Self:
        return type(self)(replace(self.settings, clip_level=False))
