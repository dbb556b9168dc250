"""Fusion joins a video's components into the feature that is searched and scored."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from tssl.cache.reader import FeatureCache
from tssl.cache.streams import TEXT
from tssl.features.spans import Components, unit

if TYPE_CHECKING:
    from tssl.temporal.head import Head

APPEARANCE = ("static", TEXT)  # the components that do not count as motion
MIN_VIDEOS_TO_STANDARDISE = 8  # fewer give no reliable mean and standard deviation
MAX_MOTION_SCALE = 4.0
MOTION_FLOOR = 0.05  # movement this small counts as noise


@dataclass(frozen=True)
class Mix:
    """A mix gives each component's share of a feature's cosine, up to a common scale."""

    weights: Mapping[str, float]
    adapts: bool = False  # every component but static is scaled by `motion_scale`
    fitted: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)  # a head's, if it has any

    def for_probes(self) -> list[Mix]:
        """Return other mixes for a probe to try, since labels may depend on appearance or direction alone."""
        if "static" not in self.weights or self.weights.keys() <= {"static", "drift"}:
            return []
        others = sum(self.weights.values()) - self.weights["static"]
        raised = {"static": 2 * others, "layout": others / 2, TEXT: others}
        return [
            *(replace(self, weights={**self.weights, n: w}) for n, w in raised.items() if n in self.weights),
            Mix({"static": 1.0}),
        ]


def feature_mixes(head: Head | None, cache: FeatureCache | None) -> dict[str, Mix]:
    """Return the features that can be asked for. Without a head, the cache's streams decide what is fused."""
    mixes = {"static": Mix({"static": 1.0}), "drift": Mix({"static": 1.0, "drift": 1.0})}
    if head is not None:
        shares, fused, settings = head.component_shares(), head.fused_weights(), head.settings
        return mixes | {
            "temporal": Mix(shares, False, head.fitted),
            "fused": Mix(fused, settings.adapt_weight and not settings.motion, head.fitted),
        }
    if cache is None:
        return mixes | {"fused": mixes["drift"]}
    if cache.spec.settings.flow:
        weights = {"static": 1.0, "layout": 0.5} | ({"moving": 1.0} if cache.spec.settings.moving else {})
    else:  # A video model's mean token has the motion in it, and a video of one clip has no drift.
        weights = dict(mixes["static" if cache.spec.encoder.frames > 1 else "drift"].weights)
    return mixes | {"fused": Mix(weights | ({TEXT: 1.5} if cache.spec.text else {}))}


def motion_scale(components: Components) -> float:
    """Return how far tokens move within a video, divided by how far the videos lie apart. It needs no label.

    Still scenes give 0, which makes the fused feature static. One scene with many actions gives the most.
    """
    within, between = float(np.median(components["motion"])), float(components["static"].var(0).sum())
    return float(np.clip((within / between) ** 0.5 - MOTION_FLOOR, 0, MAX_MOTION_SCALE)) if between else 1.0


def statistics_of(component: np.ndarray) -> np.ndarray:
    """Return the [2, width] mean and standard deviation by which a component is standardised."""
    mean, std = component.mean(0), component.std(0)
    # If the videos are few or all alike, the component is left as it is.
    if len(component) < MIN_VIDEOS_TO_STANDARDISE or std.max() <= 1e-5 * np.abs(mean).max():
        mean, std = np.zeros_like(mean), np.ones_like(std)
    # The floor keeps a channel that barely varies in this collection from dominating a later query.
    return np.stack([mean, np.maximum(std, 0.1 * std.mean())])


@dataclass(frozen=True)
class Fusion:
    """A fusion standardises each component, weights it, and joins them all into a vector of unit length."""

    weights: dict[str, float]
    statistics: Components  # each [2, width]: mean and std

    @classmethod
    def fit(cls, components: Components, mix: Mix) -> Fusion:
        """Take the scaling from the head that the mix comes from, or else fit it to these components."""
        scale = 1.0
        if mix.adapts:
            scale = float(mix.fitted["motion scale"][0]) if mix.fitted else motion_scale(components)
        weights = {name: w if name == "static" else w * scale for name, w in mix.weights.items()}
        statistics = {
            name: mix.fitted[f"{name} statistics"] if mix.fitted else statistics_of(components[name])
            for name in weights
        }
        return cls(weights, statistics)

    def weighted(self, components: Components) -> np.ndarray:
        """Join the standardised components, each scaled so that its squared length is its weight."""
        joined = [
            weight**0.5 * unit((components[name] - self.statistics[name][0]) / self.statistics[name][1])
            for name, weight in self.weights.items()
        ]
        return np.hstack(joined, dtype=np.float32)

    def __call__(self, components: Components) -> np.ndarray:
        return unit(self.weighted(components))


def fuse(components: Components, mix: Mix, gallery: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return every row's feature, standardised by its head or else by the `gallery` rows alone."""
    return Fusion.fit({name: rows[gallery] for name, rows in components.items()}, mix)(components)
