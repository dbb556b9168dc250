"""The objectives, as functions of logits and embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor


def ofl_loss(logits: Tensor, replaced: Tensor) -> Tensor:
    """Eq. 1, as a mean over frames: binary cross-entropy on [clip, frame]."""
    return F.binary_cross_entropy_with_logits(logits.float(), replaced.float())


def tsp_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """L_TSP: cross-entropy of [clip, skip, class] logits."""
    return F.cross_entropy(logits.float().flatten(0, 1), classes.flatten())


def similarity(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """The logarithm of Eq. 3's d, for each pair of rows that are already projected."""
    with torch.autocast(first.device.type, enabled=False):  # bf16 would round it to a few hundredths
        return F.normalize(first.float(), dim=-1) @ F.normalize(second.float(), dim=-1).mT / temperature


def contrastive_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """InfoNCE, both ways. Row i of each side is a pair; other rows are negatives."""
    logits = similarity(first, second, temperature)
    pairs = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


def cross_clip_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Eq. 2, negated and as a mean, on two views of [clip, frame, dim].

    Every frame of a clip's other view is a positive. As in the equation, the denominator holds the frames
    of the other clips and no positive, so the loss can fall below zero.
    """
    logits = similarity(first.flatten(0, 1), second.flatten(0, 1), temperature)
    clips = torch.arange(len(first), device=first.device).repeat_interleave(first.shape[1])
    same = clips[:, None] == clips
    positives = (logits * same).sum(1) / first.shape[1]
    return (logits.masked_fill(same, -torch.inf).logsumexp(1) - positives).mean()


def within_clip_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Eq. 4, negated and as a mean: a frame picks itself out among the frames of its clip's other view."""
    return -similarity(first, second, temperature).log_softmax(-1).diagonal(0, 1, 2).mean()
