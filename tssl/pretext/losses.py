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


def contrastive_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """InfoNCE with Eq. 3's similarity, both ways. Row i of each side is a pair; other rows are negatives."""
    logits = (
        F.normalize(first.float(), dim=-1) @ F.normalize(second.float(), dim=-1).T
    ).float() / temperature
    pairs = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
