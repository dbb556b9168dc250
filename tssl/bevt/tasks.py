"""BEVT's loss is L_image + lambda x L_video, each a cross-entropy over the tokens at masked positions.

Neither trains a CLS token, which then decays as a feature. A third term holds it to the starting encoder's.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tssl._core import ranks
from tssl.bevt.masks import nearest_visible, tube_mask
from tssl.bevt.tokenizer import Tokenizer
from tssl.datasets.folds import VALIDATION
from tssl.engines.base import Engine
from tssl.temporal import samplers
from tssl.train.loader import BatchPlan
from tssl.train.pixels import PixelObjective
from tssl.train.trainable import in_chunks

_ANCHOR_STRIDE = 4  # frames; neighbours have nearly the same token


def masked_tokens(tokens: Tensor, mask: Tensor) -> Tensor:
    """Select the [masked position, frame of its patch] targets from [clip, frame, row, column] tokens."""
    return tokens.unflatten(1, (mask.shape[1], -1)).permute(0, 1, 3, 4, 2)[mask]


class StreamObjective(PixelObjective):
    """This is one stream's loss. Images are clips of one frame, and several may come from one video."""

    measured_videos: ClassVar = {"train": 8, VALIDATION: 32}  # a clip is costly, and has hundreds of targets

    def __init__(self, tokenizer: Tokenizer, anchor: Engine | None, frames: int, *arguments: Any) -> None:
        """`anchor` runs the starting encoder, if the CLS token is to be held."""
        self.tokenizer, self.anchor, self.frames = tokenizer, anchor, frames
        super().__init__(*arguments)

    def plan(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> BatchPlan:
        backbone, count = self.model.encoder, max(1, min(self.settings.batch // len(videos), 8))
        times, lengths = -(-self.frames // backbone.tubelet), self.lengths[videos].repeat(count)
        clips = samplers.window_clips(rng, lengths, self.window, self.frames)
        masks = np.stack([tube_mask(rng, times, backbone.grid, self.settings.mask_share) for _ in clips])
        clips, masks = (rows.reshape(len(videos), count, *rows.shape[1:]) for rows in (clips, masks))
        return BatchPlan(key, videos, clips, {"mask": masks})

    def inputs(self, crops: Tensor, plan: BatchPlan) -> tuple[Tensor, ...]:
        """Return this rank's clips, masks, tokens and anchors. Training tokenizes masked frames alone."""
        clips = crops.flatten(0, 1)
        mask = torch.from_numpy(plan.targets["mask"][ranks.own_rows(len(plan.videos))]).flatten(0, 1)
        masked_frames = mask.any((2, 3)).repeat_interleave(self.frames // mask.shape[1], 1)
        needed = masked_frames | (plan.key in self.measured_videos)
        tokens = torch.zeros(*clips.shape[:2], *mask.shape[2:], dtype=torch.long)
        with torch.autocast(self.device.type, enabled=False):
            tokens[needed] = self.tokenizer(clips[needed])
            some, anchors = clips[:, min(1, self.frames - 1) :: _ANCHOR_STRIDE], torch.zeros(len(clips))
            if self.anchor:
                found = torch.from_numpy(self.anchor.embed_all(some.flatten(0, 1)))
                anchors = found.unflatten(0, some.shape[:2]).mean(1)
        return tuple(each.to(self.device) for each in (clips, mask, tokens, anchors))

    def terms(self, inputs: tuple[Tensor, ...], plan: BatchPlan) -> dict[str, Any]:
        clips, masks, tokens, anchors = inputs

        def sums(rows: Tensor) -> Tensor:
            """Return [clip, 4]: summed loss, right guesses, masked tokens, and cosine to the anchor."""
            mask = masks[rows]
            (logits, cls), truth = self.model(clips[rows], mask), masked_tokens(tokens[rows], mask)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), truth.flatten(), reduction="none")
            loss = loss.view_as(truth)
            correct = torch.zeros_like(loss) if self.model.training else logits.argmax(-1) == truth
            each = torch.stack([loss, correct, torch.ones_like(loss)], -1).sum(1)
            totals = each.new_zeros(len(rows), 3).index_add(0, mask.nonzero()[:, 0], each)
            near = (
                F.cosine_similarity(cls.float(), anchors[rows]) if self.anchor else each.new_ones(len(rows))
            )
            return torch.column_stack([totals, near])

        rows = torch.arange(len(clips), device=self.device)
        own = in_chunks(sums, rows, self.settings.checkpointing, self.frames)
        loss, correct, count, cosine = self._gathered(own, plan).mean(0)
        terms = {"loss": loss / count + self.settings.anchor_weight * (1 - cosine)}
        if self.model.training:
            return terms
        held = {"anchor_cosine": cosine} if self.anchor else {}
        return terms | held | {"accuracy": 100 * correct / count} | self._baselines(tokens, plan)

    def _gathered(self, own: Tensor, plan: BatchPlan) -> Tensor:
        """Gather a row for each clip of the whole batch from all ranks."""
        return ranks.gather(own.unflatten(0, (-1, plan.frames.shape[1])), len(plan.videos)).flatten(0, 1)

    def _baselines(self, own: Tensor, plan: BatchPlan) -> dict[str, float]:
        """Return the accuracy of guessing the commonest target, and of copying the nearest visible token."""
        tokens, masks = self._gathered(own, plan).cpu().numpy(), np.concatenate(plan.targets["mask"])
        masks = masks.repeat(self.frames // masks.shape[1], 1)
        copied = np.stack(list(map(nearest_visible, tokens, masks, strict=True)))
        return {
            "commonest": 100 * np.bincount(tokens[masks]).max() / masks.sum(),
            "nearest": 100 * (copied == tokens)[masks].mean(),
        }


@dataclass
class TwoStreams:
    model: Any
    image: StreamObjective
    video: StreamObjective
    video_weight: float
    first_batch: int  # of the images, so that they go on where the image stream alone ended

    @property
    def validation_videos(self) -> int:
        return self.video.validation_videos

    def loss(self, batch: int) -> Tensor:
        loss = self.image.loss(self.first_batch + batch)
        return loss + self.video_weight * self.video.loss(batch) if self.video_weight else loss

    def measure(self) -> dict[str, dict[str, float]]:
        images, lines = self.image.measure(), {}
        for split, video in self.video.measure().items():
            streams = {"image": images.get(split, images["train"]), "video": video}
            lines[split] = {"loss": streams["image"]["loss"] + self.video_weight * video["loss"]} | {
                f"{stream}_{name}": value
                for stream, figures in streams.items()
                for name, value in figures.items()
            }
        return lines
