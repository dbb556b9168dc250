"""This is the read-out of a head that reads motion. It pools every clip of a span, however long that is.

Tubes are described twice: as they are ("flow"), and by the transformer ("order"). Each description is pooled
by soft VLAD. The patch tokens that move give "moving". `features.fitting` fits the codebooks and the axes.
"""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tssl.cache.streams import FLOW, MOVING, TEXT, Track, Tracks
from tssl.features.layout import layout
from tssl.features.spans import Components, blocks, row_ranges, signed_root, span_means, text_vectors, unit
from tssl.temporal.head import Head
from tssl.temporal.tubes import TUBES_A_CLIP, facing_right, moving_tubes, readout_clips
from tssl.video.histograms import frame_histograms

TUBE_COMPONENTS = ("flow", "order")
NEIGHBOURS = 5
_SHARPNESS = 20  # of the soft assignment to a codebook's words, which are at most of unit length
_CLIPS_AT_ONCE = 64
_REMEMBERED_BLOCKS = 256  # 55 minutes of video in 75 MB, so that an index's two passes run the head once

type Fitted = Mapping[str, np.ndarray]


@torch.no_grad()
def describe(head: Head, flow: np.ndarray, clips: np.ndarray) -> tuple[dict[str, Tensor], Tensor]:
    """Return both descriptions of the tubes in which anything moves, and every tube's [clip, tube] weight."""
    device = next(head.model.parameters()).device
    if head.settings.shuffle_frames:
        clips = np.random.default_rng([head.settings.seed, int(np.abs(flow).sum())]).permuted(clips, axis=1)
    histograms = frame_histograms(torch.from_numpy(flow).to(device))
    tubes, weights = moving_tubes(histograms, torch.from_numpy(clips).to(device))
    weights[0, 0] += 1e-12  # so that there is always one
    tubes = facing_right(tubes[weights > 0])
    return {
        "flow": tubes.unflatten(1, (-1, 2)).mean(2).flatten(1),
        "order": head.model.read_out(tubes, "order"),
    }, weights


def whitened(fitted: Fitted, name: str, descriptions: Tensor) -> Tensor:
    mean, whitening = (
        descriptions.new_tensor(fitted[f"{name} {part}"]) for part in ("tube mean", "whitening")
    )
    return F.normalize((descriptions - mean) @ whitening, dim=1)


def _whitened_tubes(head: Head, flow: np.ndarray, clips: np.ndarray) -> tuple[dict[str, Tensor], Tensor]:
    key = hashlib.sha1(flow.tobytes() + clips.tobytes(), usedforsecurity=False).digest()
    if (found := head.remembered.get(key)) is None:
        descriptions, weights = describe(head, flow, clips)
        found = (
            {name: whitened(head.fitted, name, rows).half() for name, rows in descriptions.items()},
            weights,
        )
        held = list(head.remembered.values())  # other threads add to it
        if sum(len(kept[1]) for kept in held) > _REMEMBERED_BLOCKS * _CLIPS_AT_ONCE:
            head.remembered.clear()
        head.remembered[key] = found
    return found


def _vlad(head: Head, track: Track, spans: np.ndarray) -> Components:
    clips = readout_clips(len(track.seconds))
    ranges = row_ranges(track.seconds[clips[:, clips.shape[1] // 2]], spans)
    sums = {
        name: np.zeros((len(spans), head.fitted[f"{name} words"].size), np.float32)
        for name in TUBE_COMPONENTS
    }
    for rows, met, mask in blocks(ranges, _CLIPS_AT_ONCE):
        first, last = clips[rows].min(), clips[rows].max()
        descriptions, weights = _whitened_tubes(head, track.rows[first : last + 1], clips[rows] - first)
        for name, moving in descriptions.items():
            words = weights.new_tensor(head.fitted[f"{name} words"])
            tubes = weights.new_zeros(len(weights), TUBES_A_CLIP, words.shape[1])
            tubes[weights > 0] = moving.float()
            votes = (_SHARPNESS * (tubes @ words.T - words.square().sum(1) / 2)).softmax(2) * weights[
                ..., None
            ]
            residuals = (votes.mT @ tubes - votes.sum(1)[..., None] * words).flatten(1)
            sums[name][met] += (weights.new_tensor(mask[:, : len(weights)]) @ residuals).cpu().numpy()
    return {name: unit(signed_root(values)) for name, values in sums.items()}


def directions(pools: np.ndarray, mean_patch: np.ndarray) -> np.ndarray:
    """Return how the tokens that move in each direction differ from the usual one, as [span, pool * dim]."""
    return unit(signed_root(pools[..., :-1] - pools[..., -1:] * mean_patch).reshape(len(pools), -1))


def wide_components(head: Head, tracks: Tracks, spans: np.ndarray) -> Components:
    """Return the pooled descriptions of these spans, before they are reduced to their principal axes."""
    wide = _vlad(head, tracks[FLOW], spans) | {"layout": layout(tracks[FLOW], spans)}
    if "mean patch" in head.fitted:
        wide["moving"] = directions(span_means(tracks[MOVING], spans), head.fitted["mean patch"])
    if head.manifest.get("text"):
        wide[TEXT] = text_vectors(tracks[TEXT], spans)
    return wide


def reduced(fitted: Fitted, wide: Components) -> Components:
    return {
        name: unit((rows - fitted[f"{name} mean"]) @ fitted[f"{name} axes"]) for name, rows in wide.items()
    }


def sides(components: Components) -> tuple[np.ndarray, np.ndarray]:
    """Join the components of unit length into appearance and motion."""
    appearance = [components["static"], *([2**0.5 * components["moving"]] if "moving" in components else [])]
    return np.hstack(appearance), np.hstack([components[name] for name in TUBE_COMPONENTS])


def agreement(fitted: Fitted, components: Components) -> np.ndarray:
    """Return the sum of appearance and motion along their canonical directions, in which they correlate."""
    appearance, motion = sides(components)
    axes = np.split(fitted["agreement axes"], [appearance.shape[1]])
    return unit(unit(appearance @ axes[0]) + unit(motion @ axes[1]))


def finished(head: Head, static: np.ndarray, components: Components) -> Components:
    """Add the agreement to reduced components, and draw each span towards its nearest training windows."""
    fitted, settings, shares = head.fitted, head.settings, head.component_shares()
    text = {TEXT: components[TEXT]} if TEXT in components else {}  # the steps below would harm it
    mean, std = fitted["static statistics"]
    own = components | {"static": unit((static - mean) / std)}
    if "agreement axes" in fitted:
        own["agreement"] = agreement(fitted, own)
    if "static memory" not in fitted or not settings.neighbour_weight:
        return text | {name: own[name] for name in shares}
    weights = {"static": 1.0} | {name: settings.temporal_weight * share for name, share in shares.items()}
    cosines = sum(w * own[name] @ fitted[f"{name} memory"].T for name, w in weights.items()) / sum(
        weights.values()
    )
    cosines = np.where(cosines > 0.999, 0, cosines)  # a training window is not its own neighbour
    nearest = np.argpartition(-cosines, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    pulls = settings.neighbour_weight / NEIGHBOURS * np.take_along_axis(cosines, nearest, 1).clip(0)
    return text | {name: own[name] + np.vecmat(pulls, fitted[f"{name} memory"][nearest]) for name in shares}
