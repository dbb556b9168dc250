"""The objectives of stage one (Eq. 2 to 4) and of joint training (Eq. 5), on pixels."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tssl.temporal import losses, samplers
from tssl.temporal.batches import Batch, Clips
from tssl.temporal.model import TemporalModel
from tssl.temporal.objective import loss_terms, ofl_scores, tsp_scores
from tssl.train.loader import BatchPlan, Loader, epoch_order
from tssl.train.loop import autocast


class PixelObjective(ABC):
    """Sides are "train" and "unseen": places of videos."""

    measured_videos: ClassVar = {"train": 32, "unseen": 32}

    def __init__(self, model: Any, loader: Loader, splits: dict[str, np.ndarray], settings: Any, window: int):
        self.model, self.loader, self.settings, self.window = model, loader, settings, window
        self.device, self.lengths, self.splits = loader.device, loader.collection.lengths, splits
        train = splits["train"]
        self.epoch_clips = samplers.epoch_clips(self.lengths[train], window)
        self._order = epoch_order(train, self.lengths[train], window, settings.batch, settings.seed)
        self._fixed = {}
        for split, videos in splits.items():
            rng = np.random.default_rng(0)
            crops, plan = loader.crops(
                self.plan(split, rng.permutation(videos)[: self.measured_videos[split]], rng)
            )
            with autocast(self.device, settings):
                self._fixed[split] = self.inputs(crops, plan), plan

    def inputs(self, crops: Tensor, plan: BatchPlan) -> Any:
        """The part of the work that training does not change."""
        return self.model.encoder.frozen_part(crops)

    @abstractmethod
    def plan(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> BatchPlan: ...

    @abstractmethod
    def terms(self, inputs: Any, plan: BatchPlan) -> dict[str, Any]:
        """The "loss", and in evaluation mode the other figures that are worth watching."""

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


def projection_head(dim: int) -> nn.Module:
    """Appendix C.1.2. It is dropped after training, so it needs no running statistics."""
    norm = nn.BatchNorm1d(512, track_running_stats=False)
    return nn.Sequential(nn.Linear(dim, 512, bias=False), norm, nn.ReLU(), nn.Linear(512, 128))


class FrameObjective(PixelObjective):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        with torch.no_grad(), autocast(self.device, self.settings):  # before a checkpoint is loaded
            self._start = {s: self.model.encoder(x, len(plan.videos)) for s, (x, plan) in self._fixed.items()}

    def plan(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> BatchPlan:
        clips = samplers.window_clips(rng, self.lengths[videos], self.window, self.settings.frames)
        return BatchPlan(key, videos, np.stack([clips, clips], axis=1))

    def _contrast(self, views: Tensor) -> dict[str, Tensor]:
        arguments = views[:, 0], views[:, 1], self.settings.temperature
        cross, within = losses.cross_clip_loss(*arguments), losses.within_clip_loss(*arguments)
        return {"cross": cross, "within": within, "loss": self.settings.cross_weight * cross + within}

    def of_tokens(self, tokens: Tensor, plan: BatchPlan) -> dict[str, Any]:
        views = tokens[:, :2]
        return self._contrast(self.model.project(views.flatten(0, 2)).unflatten(0, views.shape[:3]))

    def terms(self, inputs: Tensor, plan: BatchPlan) -> dict[str, Any]:
        tokens = self.model.encoder(inputs, len(plan.videos))
        terms = self.of_tokens(tokens, plan)
        if not self.model.training:
            # The projection starts at random, so the loss would fall even if the encoder learned nothing.
            terms["token_loss"] = self._contrast(tokens)["loss"]
            terms["cosine"] = F.cosine_similarity(tokens, self._start[plan.key], dim=-1).mean()
        return terms


class JointObjective(FrameObjective):
    """A video gives two views of an OFL clip, and a TSP clip. A task leaves out those too short for it."""

    def plan(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> BatchPlan:
        settings, lengths = self.model.head.settings, self.lengths[videos]
        ofl = samplers.window_clips(rng, lengths, self.window)
        tsp, replaced, classes = ofl.copy(), np.zeros(ofl.shape, bool), np.zeros_like(ofl[:, 1:])
        for_ofl = lengths >= samplers.ofl_min_length(settings.min_distance)
        for_tsp = (lengths >= samplers.tsp_min_length(settings.skips)) & self.loader.collection.steady[videos]
        ofl[for_ofl], replaced[for_ofl] = samplers.ofl_clips(
            rng,
            lengths[for_ofl],
            settings.stride,
            settings.max_distance,
            settings.min_distance,
            settings.outliers,
        )
        tsp[for_tsp], classes[for_tsp] = samplers.tsp_clips(rng, lengths[for_tsp], settings.skips)
        targets = {"ofl": replaced, "tsp": classes, "for_ofl": for_ofl, "for_tsp": for_tsp}
        return BatchPlan(key, videos, np.stack([ofl, ofl, tsp][: 3 if settings.tsp else 2], axis=1), targets)

    def _clips(self, task: str, place: int, tokens: Tensor, plan: BatchPlan) -> Clips | None:
        rows = np.flatnonzero(plan.targets[f"for_{task}"])
        if not len(rows) or not getattr(self.settings, task):
            return None
        targets = torch.from_numpy(plan.targets[task][rows]).to(self.device)
        return Clips(
            tokens[rows, place], plan.videos[rows], plan.frames[rows, place], np.ones_like(rows), targets
        )

    def of_tokens(self, tokens: Tensor, plan: BatchPlan) -> dict[str, Any]:
        head: TemporalModel = self.model.head
        batch = Batch(self._clips("ofl", 0, tokens, plan), self._clips("tsp", 2, tokens, plan), None)
        frames, temporal = super().of_tokens(tokens, plan), loss_terms(head, batch)
        terms = frames | temporal | {"loss": temporal["loss"] + self.settings.contrast * frames["loss"]}
        for clips, read, score in (
            (batch.ofl, head.ofl_logits, ofl_scores),
            (batch.tsp, head.tsp_logits, tsp_scores),
        ):
            if clips and not head.training:
                terms |= score(read(head(clips.tokens)).float().cpu().numpy(), clips.targets.cpu().numpy())
        return terms
