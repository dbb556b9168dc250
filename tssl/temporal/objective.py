"""Stage two's objective on a batch, and its scores under the fixed protocol."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tssl.cache.reader import FeatureCache
from tssl.metrics.classification import mean_average_precision
from tssl.temporal import losses, samplers
from tssl.temporal.batches import Batch
from tssl.temporal.model import TemporalModel

# A further term of the objective. The model maps `clips.tokens` to [clip, 8, width].
type Loss = Callable[[TemporalModel, Batch], Tensor]

PRETEXT_SCORES = ("ofl_ap", "ofl_chance", "tsp_top1", "tsp_chance")
PROTOCOL_CLIPS = 2048
_CLIPS_AT_ONCE = 512


def loss_terms(model: TemporalModel, batch: Batch, extra: Loss | None = None) -> dict[str, Tensor]:
    """Each term that the settings and the batch allow, and under "loss" their weighted sum (Eq. 5)."""
    settings = model.settings
    ofl, tsp = batch.ofl if settings.ofl else None, batch.tsp if settings.tsp else None
    tokens = [clips.tokens for clips in (ofl, tsp) if clips]
    outputs = iter(model(torch.cat(tokens)).split([len(t) for t in tokens]) if tokens else ())  # one pass
    terms = {}
    if ofl:
        logits, replaced = model.ofl_logits(next(outputs)), ofl.targets
        if settings.clip_level:
            logits, replaced = logits.mean(1), replaced.any(1)
        terms["ofl"] = losses.ofl_loss(logits, replaced)
    if tsp:
        output, classes = next(outputs), tsp.targets
        if settings.clip_level:
            logits, classes = model.tsp(output.mean(1, keepdim=True)), classes[:, :1]
        else:
            logits = model.tsp_logits(output)
        terms["tsp"] = losses.tsp_loss(logits, classes)
    if batch.pair and settings.contrast:
        first, second = model.embedding(torch.cat([clips.tokens for clips in batch.pair])).chunk(2)
        terms["contrast"] = losses.contrastive_loss(first, second, settings.temperature)
    weighted = [getattr(settings, name) * term for name, term in terms.items()]
    if extra:
        terms["custom"] = extra(model, batch)
        weighted.append(terms["custom"].float())
    return terms | {"loss": torch.stack(weighted).sum() if weighted else torch.zeros(())}


def ofl_scores(logits: np.ndarray, replaced: np.ndarray) -> dict[str, float]:
    precision = mean_average_precision(logits.reshape(-1, 1), replaced.reshape(-1, 1))
    return {"ofl_ap": precision, "ofl_chance": 100 * float(replaced.mean())}


def tsp_scores(logits: np.ndarray, classes: np.ndarray) -> dict[str, float]:
    right, commonest = (logits.argmax(-1) == classes).mean(), np.bincount(classes.ravel()).max()
    return {"tsp_top1": 100 * float(right), "tsp_chance": 100 * float(commonest / classes.size)}


@torch.no_grad()
def pretext_scores(
    model: TemporalModel, cache: FeatureCache, video_ids: Sequence[str], clips: int = PROTOCOL_CLIPS
) -> dict[str, float | None]:
    """OFL average precision and TSP accuracy, in percent, each with its chance level.

    The sampler is fixed, whatever the model trained on: an augmented view, stride 4, 0 to 4 outliers from
    within 64 frames. A task that no video is long enough for is None.
    """
    rng, skips = np.random.default_rng(0), model.settings.skips or ()
    everyone, device = cache.positions(video_ids), next(model.parameters()).device

    clock = cache.clock(model.settings.rate)

    def draw(pool: np.ndarray, min_length: int) -> np.ndarray:
        pool = pool[clock.lengths[pool] >= min_length]
        return np.resize(rng.permutation(pool), clips if len(pool) else 0)

    def predict(videos: np.ndarray, frames: np.ndarray, read: Callable[[Tensor], Tensor]) -> np.ndarray:
        frames = clock.frames(videos, frames)
        tokens = cache.gather(videos[:, None], frames, cache.augmented_views(rng, len(videos))[:, None])
        shares = torch.from_numpy(tokens).split(_CLIPS_AT_ONCE)
        return torch.cat([read(model(share.to(device).float())) for share in shares]).float().cpu().numpy()

    scores: dict[str, float | None] = dict.fromkeys(PRETEXT_SCORES)
    if len(videos := draw(everyone, samplers.MIN_OFL_LENGTH)):
        frames, replaced = samplers.ofl_clips(rng, clock.lengths[videos])
        scores |= ofl_scores(predict(videos, frames, model.ofl_logits), replaced)
    if len(videos := draw(everyone[clock.steady[everyone]], samplers.tsp_min_length(skips))):
        frames, classes = samplers.tsp_clips(rng, clock.lengths[videos], skips)
        scores |= tsp_scores(predict(videos, frames, model.tsp_logits), classes)
    return scores
