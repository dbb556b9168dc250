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
from tssl.train.loader import Draw, Loader, epoch_order
from tssl.train.loop import autocast


class PixelTask(ABC):
    """Sides are "train" and "unseen": places of videos."""

    measured_videos: ClassVar = {"train": 32, "unseen": 32}

    def __init__(self, model: Any, loader: Loader, sides: dict[str, np.ndarray], settings: Any, window: int):
        self.model, self.loader, self.settings, self.window = model, loader, settings, window
        self.device, self.lengths, self.sides = loader.device, loader.collection.lengths, sides
        train = sides["train"]
        self.epoch_clips = samplers.epoch_clips(self.lengths[train], window)
        self._order = epoch_order(train, self.lengths[train], window, settings.batch, settings.seed)
        self._fixed = {}
        for side, videos in sides.items():
            rng = np.random.default_rng(0)
            crops, draw = loader.crops(
                self.draw(side, rng.permutation(videos)[: self.measured_videos[side]], rng)
            )
            with autocast(self.device, settings):
                self._fixed[side] = self.inputs(crops, draw), draw

    def inputs(self, crops: Tensor, draw: Draw) -> Any:
        """The part of the work that training does not change."""
        return self.model.encoder.frozen_part(crops)

    @abstractmethod
    def draw(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> Draw: ...

    @abstractmethod
    def terms(self, inputs: Any, draw: Draw) -> dict[str, Any]:
        """The "loss", and in evaluation mode the other figures that are worth watching."""

    def _numbered(self, batch: int) -> Draw:
        seed = self.settings.seed
        return self.draw(f"{seed}/{batch}", self._order(batch), np.random.default_rng([seed, batch, 1]))

    def loss(self, batch: int) -> Tensor:
        crops, draw = self.loader.crops(self._numbered(batch), self._numbered(batch + 1))
        return self.terms(self.inputs(crops, draw), draw)["loss"]

    def measure(self) -> dict[str, dict[str, float]]:
        with autocast(self.device, self.settings):
            measured = {side: self.terms(*fixed) for side, fixed in self._fixed.items()}
        return {
            side: {name: float(value) for name, value in terms.items()} for side, terms in measured.items()
        }


def projection_head(dim: int) -> nn.Module:
    """Appendix C.1.2. It is dropped after training, so it needs no running statistics."""
    norm = nn.BatchNorm1d(512, track_running_stats=False)
    return nn.Sequential(nn.Linear(dim, 512, bias=False), norm, nn.ReLU(), nn.Linear(512, 128))


class FrameTask(PixelTask):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        with torch.no_grad(), autocast(self.device, self.settings):  # before a checkpoint is loaded
            self._start = {s: self.model.encoder(x, len(draw.videos)) for s, (x, draw) in self._fixed.items()}

    def draw(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> Draw:
        clips = samplers.window_clips(rng, self.lengths[videos], self.window, self.settings.frames)
        return Draw(key, videos, np.stack([clips, clips], axis=1))

    def _contrast(self, views: Tensor) -> dict[str, Tensor]:
        arguments = views[:, 0], views[:, 1], self.settings.temperature
        cross, within = losses.cross_clip_loss(*arguments), losses.within_clip_loss(*arguments)
        return {"cross": cross, "within": within, "loss": self.settings.cross_weight * cross + within}

    def of_tokens(self, tokens: Tensor, draw: Draw) -> dict[str, Any]:
        views = tokens[:, :2]
        return self._contrast(self.model.project(views.flatten(0, 2)).unflatten(0, views.shape[:3]))

    def terms(self, inputs: Tensor, draw: Draw) -> dict[str, Any]:
        tokens = self.model.encoder(inputs, len(draw.videos))
        terms = self.of_tokens(tokens, draw)
        if not self.model.training:
            # The projection starts at random, so the loss would fall even if the encoder learned nothing.
            terms["token_loss"] = self._contrast(tokens)["loss"]
            terms["cosine"] = F.cosine_similarity(tokens, self._start[draw.key], dim=-1).mean()
        return terms


class JointTask(FrameTask):
    """A video gives two views of an OFL clip, and a TSP clip. A task leaves out those too short for it."""

    def draw(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> Draw:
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
        return Draw(key, videos, np.stack([ofl, ofl, tsp][: 3 if settings.tsp else 2], axis=1), targets)

    def _clips(self, task: str, place: int, tokens: Tensor, draw: Draw) -> Clips | None:
        rows = np.flatnonzero(draw.targets[f"for_{task}"])
        if not len(rows) or not getattr(self.settings, task):
            return None
        targets = torch.from_numpy(draw.targets[task][rows]).to(self.device)
        return Clips(
            tokens[rows, place], draw.videos[rows], draw.frames[rows, place], np.ones_like(rows), targets
        )

    def of_tokens(self, tokens: Tensor, draw: Draw) -> dict[str, Any]:
        head: TemporalModel = self.model.head
        batch = Batch(self._clips("ofl", 0, tokens, draw), self._clips("tsp", 2, tokens, draw), None)
        frames, temporal = super().of_tokens(tokens, draw), loss_terms(head, batch)
        terms = frames | temporal | {"loss": temporal["loss"] + self.settings.contrast * frames["loss"]}
        for clips, read, score in (
            (batch.ofl, head.ofl_logits, ofl_scores),
            (batch.tsp, head.tsp_logits, tsp_scores),
        ):
            if clips and not head.training:
                terms |= score(read(head(clips.tokens)).float().cpu().numpy(), clips.targets.cpu().numpy())
        return terms
