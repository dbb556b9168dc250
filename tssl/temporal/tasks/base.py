"""A pretext task says how clips are sampled, and how the head's outputs for them are judged."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self, SupportsFloat

import numpy as np
from torch import Tensor, nn

from tssl.temporal.samplers import CLIP_FRAMES


class PretextTask(ABC):
    """Subclass it, and pass an instance in `tasks=` to `tssl.pretrain_temporal` or `tssl.ablate`.

    `outputs` are the transformer's, as [clip, 8, width]. `layer` is the module from `output_layer`, and
    `targets` are those of `sample`, as a tensor.
    """

    name: str  # the metrics call its loss NAME, and each of its scores NAME_SCORE
    weight = 1.0  # its loss is multiplied by this in the objective
    min_frames = CLIP_FRAMES  # a shorter video gives no clip; padding it could give the target away
    needs_steady_rate = False  # whether videos that are much slower than the others must be left out
    score_names: tuple[str, ...] = ()  # these are reported as None if no video is long enough

    @abstractmethod
    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return [clip, 8] frame numbers and [clip, ...] targets, for videos of these lengths."""

    @abstractmethod
    def output_layer(self, width: int) -> nn.Module:
        """Return a new layer that makes this task's predictions from the outputs."""

    @abstractmethod
    def loss(self, layer: nn.Module, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of these clips."""

    def score(self, layer: nn.Module, outputs: Tensor, targets: Tensor) -> Mapping[str, SupportsFloat]:
        """Return scores in percent, by name. The one called "chance" is shown as the chance level."""
        return {}

    def for_scoring(self) -> Self:
        """Return the task as it is scored, which may sample differently from the one that trains."""
        return self

    def accepts(self, lengths: np.ndarray, steady: np.ndarray) -> np.ndarray:
        """Return a mask of the videos that can give a clip."""
        return (lengths >= self.min_frames) & (steady | (not self.needs_steady_rate))
