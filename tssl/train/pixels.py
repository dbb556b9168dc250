"""Every objective on pixels plans its batches, loads their crops, and measures fixed ones."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from tssl.datasets.folds import VALIDATION
from tssl.temporal import samplers
from tssl.train.loader import BatchPlan, Loader, epoch_order
from tssl.train.loop import autocast


class PixelObjective(ABC):
    measured_videos: ClassVar = {"train": 32, VALIDATION: 32}

    def __init__(self, model: Any, loader: Loader, settings: Any, window: int) -> None:
        self.model, self.loader, self.settings, self.window = model, loader, settings, window
        self.device, self.lengths = loader.device, loader.collection.clock.lengths
        splits = loader.collection.splits
        train, self.validation_videos = splits["train"], len(splits.get(VALIDATION, ()))
        self.epoch_clips = samplers.epoch_clips(self.lengths[train], window)
        self._order = epoch_order(train, self.lengths[train], window, settings.batch, settings.seed)
        self._fixed = {}
        for split, videos in splits.items():
            rng = np.random.default_rng(0)
            measured = rng.permutation(videos)[: self.measured_videos[split]]
            crops, plan = loader.crops(self.plan(split, measured, rng))
            with autocast(self.device, settings):
                self._fixed[split] = self.inputs(crops, plan), plan

    def inputs(self, crops: Tensor, plan: BatchPlan) -> Any:
        """Do the part of the forward pass that training does not change."""
        return self.model.encoder.frozen_part(crops)

    @abstractmethod
    def plan(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> BatchPlan: ...

    @abstractmethod
    def terms(self, inputs: Any, plan: BatchPlan) -> dict[str, Any]:
        """Return the "loss", and in evaluation mode the other figures that are worth watching."""

    def _numbered(self, batch: int) -> BatchPlan:
        seed = self.settings.seed
        return self.plan(f"{seed}/{batch}", self._order(batch), np.random.default_rng([seed, batch, 1]))

    def loss(self, batch: int) -> Tensor:
        crops, plan = self.loader.crops(self._numbered(batch), self._numbered(batch + 1))
        return self.terms(self.inputs(crops, plan), plan)["loss"]

    def measure(self) -> dict[str, dict[str, float]]:
        with autocast(self.device, self.settings):
            measured = {split: self.terms(*fixed) for split, fixed in self._fixed.items()}
        return {
            split: {name: float(value) for name, value in terms.items()} for split, terms in measured.items()
        }
