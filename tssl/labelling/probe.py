"""The linear probe fits scikit-learn's logistic regression in PyTorch, by L-BFGS on whitened coordinates."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import log_softmax
from torch import Tensor

from tssl._core.hardware import has_bf16
from tssl.datasets.folds import group_folds
from tssl.datasets.protocol import Protocol
from tssl.features.fusion import Fusion, Mix
from tssl.features.spans import Components
from tssl.metrics.classification import mean_average_precision, top_hits

C_VALUES = (1.0, 10.0, 100.0, 1000.0)  # these inverse regularisations suit features of unit length
_ONE_FOLD_ABOVE = 5000
_LARGE = 5 * 10**9  # rows x columns x classes, from which bf16 and a looser stop pay
_BASIS_ROWS = 16_384


def _basis(centred: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Return the principal axes as [dim, axis], and the variance along each."""
    if rows >= centred.shape[1]:
        energy, axes = torch.linalg.eigh((centred.T @ centred).double())
    else:  # under an L2 penalty the weights lie in the span of the rows
        energy, axes = torch.linalg.eigh((centred @ centred.T).double())
        kept = energy > 1e-6 * energy.max()
        energy, axes = energy[kept], centred.T.double() @ (axes[:, kept] / energy[kept].sqrt())
    return axes.float(), energy.float().clamp(min=0) / len(centred)


class LinearProbe:
    """The probe is multinomial, or one-vs-rest for several labels. Each fit starts from the one before."""

    def __init__(self, features: np.ndarray, truth: np.ndarray, multi_label: bool, device: torch.device):
        self.present, self.multi_label = truth.sum(axis=0) > 0, multi_label
        self.large = features.size * int(self.present.sum()) > _LARGE
        rows = torch.from_numpy(features).to(device)
        self.truth = torch.from_numpy(truth[:, self.present]).to(device)
        self.mean = rows.mean(0)
        self.axes, self.variance = _basis(rows[:: -(-len(rows) // _BASIS_ROWS)] - self.mean, len(rows))
        self.dtype = torch.bfloat16 if self.large and has_bf16(device) else torch.float32
        size = 2048 if device.type == "cpu" else 65_536
        self.chunks = [((chunk - self.mean) @ self.axes).to(self.dtype) for chunk in rows.split(size)]
        self.positives = [chunk.nonzero(as_tuple=True) for chunk in self.truth.split(size)]
        shares = (self.truth.sum(0) / len(rows)).clamp(1e-6, 1 - 1e-6)
        self.weights = torch.zeros(len(self.variance), len(shares), device=device)
        self.bias = shares.logit() if multi_label else shares.log()
        self.curvature = (shares * (1 - shares)).clamp(min=1e-6)

    def _loss(self, weights: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the summed loss, and its gradients for the weights and the bias."""
        loss = torch.zeros((), dtype=torch.float64, device=bias.device)
        for_weights, for_bias = torch.zeros_like(weights), torch.zeros_like(bias)
        rounded = weights.to(self.dtype)
        for chunk, positives in zip(self.chunks, self.positives, strict=True):
            logits = (chunk @ rounded).float().add_(bias)
            if self.multi_label:
                loss += F.softplus(logits).sum() - logits[positives].sum()
                errors = logits.sigmoid_()
            else:
                errors = logits.softmax(1)
                loss -= errors[positives].clamp(min=1e-30).log().sum()
            errors[positives] -= 1
            for_weights += chunk.T @ errors.to(self.dtype)
            for_bias += errors.sum(0)
        return loss, for_weights, for_bias

    def fit(self, C: float, rough: bool = False) -> LinearProbe:
        """Fit with the inverse regularisation `C`, which means the same as in scikit-learn.

        A `rough` fit stops sooner, and is good enough to compare settings.
        """
        count = len(self.truth)
        # In these coordinates the loss curves about equally in every direction.
        scale = (0.5 * self.curvature * self.variance[:, None] + 1 / (C * count)).rsqrt()
        scale = torch.cat([scale, (0.5 * self.curvature).rsqrt()[None]])
        scaled = torch.cat([self.weights, self.bias[None]]) / scale

        def objective() -> float:
            weights, bias = (scaled * scale).split([len(self.weights), 1])
            loss, for_weights, for_bias = self._loss(weights, bias[0])
            scaled.grad = torch.cat([for_weights + weights / C, for_bias[None]]) * scale / count
            return float(loss + weights.square().sum() / (2 * C)) / count

        tolerance = 3e-4 if self.large or rough else 1e-6
        torch.optim.LBFGS(
            [scaled], max_iter=300, tolerance_change=tolerance, history_size=10, line_search_fn="strong_wolfe"
        ).step(objective)
        self.weights, self.bias = (scaled * scale)[:-1], (scaled * scale)[-1]
        return self

    def layer(self) -> np.ndarray:
        """Return [dim + 1, class] weights, then biases. A class without training rows gets -inf."""
        weights, layer = (
            self.axes @ self.weights,
            np.zeros((len(self.mean) + 1, len(self.present)), np.float32),
        )
        layer[-1] = -np.inf
        layer[:, self.present] = torch.cat([weights, (self.bias - self.mean @ weights)[None]]).cpu().numpy()
        return layer

    def log_probabilities(self, features: np.ndarray) -> np.ndarray:
        return layer_scores(self.layer(), features, self.multi_label)


def layer_scores(layer: np.ndarray, features: np.ndarray, multi_label: bool) -> np.ndarray:
    """Return [row, class] log probabilities, or log odds if rows have several labels."""
    logits = features @ layer[:-1] + layer[-1]
    return logits if multi_label else log_softmax(logits, axis=1)


def choose_regularisation(
    features: np.ndarray, truth: np.ndarray, groups: list[str], multi_label: bool, device: torch.device
) -> tuple[tuple[float, float], float]:
    """Return the best score on held-out groups of the train split, and its C. Confidence breaks a tie."""
    right, confidence = np.zeros((2, len(C_VALUES)))
    for held in group_folds(groups, 3)[: 1 if len(truth) > _ONE_FOLD_ABOVE else 3]:
        if truth[~held].any():
            probe = LinearProbe(features[~held], truth[~held], multi_label, device)
            for index, C in enumerate(C_VALUES):
                scores = probe.fit(C, rough=True).log_probabilities(features[held])
                if multi_label:
                    right[index] += mean_average_precision(scores, truth[held])
                else:
                    right[index] += top_hits(scores, truth[held], 1).sum()
                    confidence[index] += np.exp(scores[truth[held]]).sum()
    best = np.lexsort((confidence, right))[-1]
    return (right[best], confidence[best]), C_VALUES[best]


def best_probe(
    weightings: Iterable[np.ndarray],
    truth: np.ndarray,
    groups: list[str],
    multi_label: bool,
    device: torch.device,
) -> tuple[int, LinearProbe]:
    """Return the index of the version of the features that validates best, and a probe fitted to it."""
    device = device if device.type == "cuda" else torch.device("cpu")  # MPS has no float64
    tried = ((choose_regularisation(rows, truth, groups, multi_label, device), rows) for rows in weightings)
    index, ((_, C), rows) = max(enumerate(tried), key=lambda trial: trial[1][0][0])
    return index, LinearProbe(rows, truth, multi_label, device).fit(C)


@dataclass(frozen=True)
class VideoProbe:
    """This labels whole videos by a linear probe, on the weighting of components that suits the labels."""

    fusion: Fusion
    layer: np.ndarray  # as from `LinearProbe.layer`
    multi_label: bool

    @classmethod
    def train(
        cls, components: Components, mix: Mix, protocol: Protocol, rows: np.ndarray, device: torch.device
    ) -> Self:
        """Learn from the protocol's rows that the mask `rows` selects, and from nothing else."""
        (_, truth, multi_label), own = (
            protocol.labels,
            {name: each[rows] for name, each in components.items()},
        )
        fusions = [Fusion.fit(own, weighting) for weighting in (mix, *mix.for_probes())]
        groups = [row.group for row in compress(protocol.rows, rows)]
        best, probe = best_probe(
            (fusion(own) for fusion in fusions), truth[rows], groups, multi_label, device
        )
        return cls(fusions[best], probe.layer(), multi_label)

    def __call__(self, components: Components) -> np.ndarray:
        return layer_scores(self.layer, self.fusion(components), self.multi_label)
