"""These functions give stage two's objective on a batch, and the scores of its pretext tasks."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tssl.cache.reader import FeatureCache
from tssl.temporal.batches import Batch, clock_of, read_clips, sample_clips
from tssl.temporal.contrast import contrastive_loss
from tssl.temporal.custom import Loss
from tssl.temporal.model import TemporalModel
from tssl.temporal.tasks.base import PretextTask

PROTOCOL_CLIPS = 2048  # or two for each tick, if the videos are too short to hold so many different ones
_FEWEST_CLIPS, _CLIPS_AT_ONCE = 128, 512


def loss_terms(model: TemporalModel, batch: Batch, extra: Loss | None = None) -> dict[str, Tensor]:
    """Return each term that the settings and the batch allow, and as "loss" their weighted sum (Eq. 5)."""
    tasks = [(task, clips) for task in model.tasks if task.weight and (clips := getattr(batch, task.name))]
    tokens = [clips.tokens for _, clips in tasks]
    outputs = model(torch.cat(tokens)).split([len(chunk) for chunk in tokens]) if tasks else ()  # one pass
    terms, weights = {}, {"contrast": model.settings.contrast, "custom": 1.0}
    for (task, clips), output in zip(tasks, outputs, strict=True):
        terms[task.name] = task.loss(model.output_layers[task.name], output, clips.targets)
        weights[task.name] = task.weight
    if batch.pair and model.settings.contrast:
        first, second = model.embedding(torch.cat([clips.tokens for clips in batch.pair])).chunk(2)
        if model.settings.motion:  # the two tubes together must match what the stretch looks like
            appearance = torch.stack([cast(Tensor, clips.appearance) for clips in batch.pair]).mean(0)
            first, second = first + second, appearance - appearance.mean(0)
        terms["contrast"] = contrastive_loss(first, second, model.settings.temperature)
    if extra:
        terms["custom"] = extra(model, batch)
    weighted = [weights[name] * term.float() for name, term in terms.items()]
    return terms | {"loss": torch.stack(weighted).sum() if weighted else torch.zeros(())}


def task_scores(model: TemporalModel, task: PretextTask, tokens: Tensor, targets: Tensor) -> dict[str, float]:
    """Return a task's scores on these clips, under names such as "ofl_ap"."""
    outputs = torch.cat([model(chunk.to(targets.device).float()) for chunk in tokens.split(_CLIPS_AT_ONCE)])
    scores = task.score(model.output_layers[task.name], outputs, targets)
    return {f"{task.name}_{name}": float(value) for name, value in scores.items()}


def no_scores(model: TemporalModel) -> dict[str, float | None]:
    """Return None under the name of each score that the tasks declare."""
    return {f"{task.name}_{name}": None for task in model.tasks for name in task.score_names}


@torch.no_grad()
def pretext_scores(
    model: TemporalModel, cache: FeatureCache, video_ids: Sequence[str], most: int = PROTOCOL_CLIPS
) -> dict[str, float | None]:
    """Score each task on the same clips of an augmented view, whatever the model trained on."""
    rng, clock, scores = np.random.default_rng(0), clock_of(cache, model.settings), no_scores(model)
    indices, device = cache.positions(video_ids), next(model.parameters()).device
    for task in (task.for_scoring() for task in model.tasks):
        if len(pool := indices[task.accepts(clock.lengths[indices], clock.steady[indices])]):
            clips = min(most, max(_FEWEST_CLIPS, 2 * int(clock.lengths[pool].sum())))
            videos = np.resize(rng.permutation(pool), clips)
            frames, targets = sample_clips(task, rng, clock.lengths[videos])
            where = videos, clock.frames(videos, frames), cache.augmented_views(rng, clips)
            tokens = read_clips(cache, model.settings.motion, where, rng, device)
            scores |= task_scores(model, task, tokens, torch.from_numpy(targets).to(device))
    return scores
