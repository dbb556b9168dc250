"""The timeline model is five dilated convolutions over steps, as in MS-TCN, and Viterbi decoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import softmax
from torch import Tensor, nn

from tssl._core.optimisation import OptimiserSettings
from tssl.datasets.intervals import UNLABELLED
from tssl.datasets.table import Row
from tssl.features.steps import STEP_SECONDS
from tssl.labelling import markov
from tssl.metrics.timelines import segments
from tssl.train.loop import Schedule, seeded, train_briefly

_WIDTH, _DILATIONS = 64, (1, 2, 4, 8, 16)
_CROP_STEPS, _STEPS_AT_ONCE = 64, 4096
_DROPOUT, _SMOOTHING = 0.3, 0.1
_INPUT_SCALE = 4.0
_SPEED_CHANGE = 0.6  # the logarithm of the most by which a crop is sped up or slowed down
_GAIN, _NOISE, _NOISE_STEPS = 0.3, 0.5, 4  # of each component, and of each input for a second at a time
_SHIFT = 0.7  # of the difference between two recordings, which is added to a crop
_RARE = 0.05  # of the labelled time
_SELF_TRAINING_ROUNDS = 4
_MOST_GROWTH = 2.0  # a class's share of the guessed labels, against its share of the marked ones


class TimelineNetwork(nn.Module):
    transitions: Tensor
    brief: Tensor
    shares: Tensor  # of each class in the labelled time

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(inputs, _WIDTH), nn.Linear(_WIDTH, classes)
        self.layers = nn.ModuleList(nn.Linear(3 * _WIDTH, _WIDTH) for _ in _DILATIONS)
        self.register_buffer("transitions", torch.zeros(classes, classes))
        self.register_buffer("brief", torch.zeros(classes, dtype=torch.bool))
        self.register_buffer("shares", torch.ones(classes) / classes)

    def _dropped(self, x: Tensor) -> Tensor:
        return x * (torch.rand_like(x[:, :1]) > _DROPOUT).div(1 - _DROPOUT) if self.training else x

    def forward(self, steps: Tensor) -> Tensor:
        """Map [crop, step, input] to [crop, step, class] logits. A linear layer is the faster convolution."""
        x = self.first(self._dropped(steps))
        for gap, layer in zip(_DILATIONS, self.layers, strict=True):
            padded = F.pad(x, (0, 0, gap, gap))
            x = x + self._dropped(
                F.gelu(layer(torch.cat([padded[:, : -2 * gap], x, padded[:, 2 * gap :]], 2)))
            )
        return self.last(x)


def _inputs(steps: np.ndarray) -> Tensor:
    """Flatten the last two axes of steps, and scale them for the first layer."""
    return torch.from_numpy(steps).float().flatten(-2) * _INPUT_SCALE


def _brief(marks: list[np.ndarray], classes: int) -> np.ndarray:
    """Return a mask of the classes that usually last under a second. Context and decoding would blur them."""
    labels, starts, stops = np.hstack(list(map(segments, marks)))
    lengths = (stops - starts)[labels != UNLABELLED] * STEP_SECONDS
    return np.bincount(labels[labels != UNLABELLED], np.where(lengths < 1, 1, -1), classes) > 0


def _guessed(
    steps: list[np.ndarray], marks: list[np.ndarray], brief: np.ndarray, seed: int
) -> list[np.ndarray]:
    """Return the timelines with guesses for up to an hour of their unmarked time. No guess is `brief`."""
    rng, classes = np.random.default_rng(seed), len(brief)
    timelines = [own.copy() for own in marks]
    every = markov.stretches(list(map(len, steps)))
    marked = [(index, rows) for index, rows in every if marks[index][rows].max() != UNLABELLED]
    marked = marked[:: 1 + sum(rows.stop - rows.start for _, rows in marked) // markov.MOST_STEPS]
    chosen = marked + [each for each in markov.stretches(list(map(len, steps)), rng) if each not in marked]
    contexts = [markov.with_context(steps[index][rows]) for index, rows in chosen]
    known = [marks[index][rows] for index, rows in chosen]
    model, found = markov.refined(contexts, known, classes, _SELF_TRAINING_ROUNDS, marks_hold=True)
    guesses, evidence, truth = map(np.concatenate, (found, list(map(model, contexts)), known))
    doubtful = (evidence.argmax(1) != guesses) | brief[guesses]
    guesses[doubtful & (truth == UNLABELLED)] = UNLABELLED
    # A rare class could swallow whatever fits no class, so each keeps only as many as its marks suggest.
    for label, count in enumerate(np.bincount(truth[truth != UNLABELLED], minlength=classes)):
        own = np.flatnonzero((guesses == label) & (truth == UNLABELLED))
        most = round(_MOST_GROWTH * len(truth) * count / (truth != UNLABELLED).sum())
        guesses[own[np.argsort(-evidence[own, label])[most:]]] = UNLABELLED
    for (index, rows), own in zip(chosen, np.split(guesses, np.cumsum(list(map(len, known)))), strict=False):
        timelines[index][rows] = own
    return timelines


class _Objective:
    """Each batch has crops of the recordings, at other speeds, moved towards other recordings, and noisy."""

    def __init__(
        self, steps: list[np.ndarray], marks: list[np.ndarray], classes: int, settings: OptimiserSettings
    ) -> None:
        few = np.mean(np.concatenate(marks) != UNLABELLED) < 0.5
        self.settings, self.brief = settings, _brief(marks, classes)
        timelines = _guessed(steps, marks, self.brief, settings.seed) if few else marks
        used = [index for index, timeline in enumerate(timelines) if timeline.max() != UNLABELLED]
        self.steps, self.labels, self.marks = (
            np.concatenate([each[i] for i in used]) for each in (steps, timelines, marks)
        )
        lengths = np.array([len(steps[index]) for index in used])
        self.ends = np.cumsum(lengths)
        self.starts = self.ends - lengths
        self.labelled = np.flatnonzero(self.labels != UNLABELLED)
        labels = self.labels[self.labelled]
        self.odds = np.cumsum(np.bincount(labels)[labels] ** -0.5)  # crops favour the rare classes
        self.offsets = self._offsets(classes)
        self.model = self._network(timelines, classes)

    def _network(self, timelines: list[np.ndarray], classes: int) -> TimelineNetwork:
        """Return an untrained network that holds what decoding needs to know of the labels."""
        lasting = (timeline[~np.isin(timeline, np.flatnonzero(self.brief))] for timeline in timelines)
        labels, marked = self.labels[self.labelled], (self.marks != UNLABELLED).sum()
        shares = np.bincount(labels, minlength=classes) / len(labels)
        shares[self.brief] *= len(labels) / marked  # none of the guesses is of these
        with seeded(self.settings.seed):
            network = TimelineNetwork(self.steps[0].size, classes)
        network.transitions.copy_(torch.from_numpy(markov.transitions(lasting, classes)))
        network.brief.copy_(torch.from_numpy(self.brief))
        network.shares.copy_(torch.from_numpy(shares))
        return network

    def _offsets(self, classes: int) -> Tensor:
        """Return how each recording's steps differ from the usual ones of their classes."""
        some = self.labelled[:: 1 + len(self.labelled) // 20_000]
        rows, labels = _inputs(self.steps[some]), torch.from_numpy(self.labels[some])

        def means(rows: Tensor, groups: Tensor, count: int) -> Tensor:
            sizes = torch.bincount(groups, minlength=count).clamp(min=1)
            return rows.new_zeros(count, rows.shape[1]).index_add_(0, groups, rows) / sizes[:, None]

        owners = torch.from_numpy(np.searchsorted(self.ends, some, side="right"))
        return means(rows - means(rows, labels, classes)[labels], owners, len(self.ends))

    def loss(self, batch: int) -> Tensor:
        rng, size = np.random.default_rng([self.settings.seed, batch]), (self.settings.batch, 1)
        centres = self.labelled[np.searchsorted(self.odds, rng.uniform(0, self.odds[-1], size))]
        owners = np.searchsorted(self.ends, centres, side="right")
        along = np.arange(_CROP_STEPS) - rng.integers(_CROP_STEPS // 4, 3 * _CROP_STEPS // 4, size)
        wanted = np.rint(centres + along * np.exp(rng.uniform(-_SPEED_CHANGE, _SPEED_CHANGE, size))).astype(
            int
        )
        rows = wanted.clip(self.starts[owners], self.ends[owners] - 1)
        first, second = self.offsets[rng.integers(len(self.offsets), size=(2, *size))]
        gains = rng.lognormal(0, _GAIN, (*size, self.steps.shape[1], 1)).astype(np.float32)
        inputs = _inputs(self.steps[rows] * gains).add_(_SHIFT * (first - second))
        inputs += _NOISE * torch.randn_like(inputs[:, ::_NOISE_STEPS]).repeat_interleave(_NOISE_STEPS, 1)
        inputs *= torch.from_numpy(rows == wanted)[..., None]
        labels = torch.from_numpy(np.where(rows == wanted, self.labels[rows], UNLABELLED)).flatten()
        logits = self.model(inputs).flatten(0, 1).log_softmax(1)
        # Labels are smoothed towards the classes' shares. Equal shares would overrate a rare class.
        smooth = -(logits @ self.model.shares)[labels != UNLABELLED].mean()
        if self.brief.any():  # a guess does not rule out a brief class
            either = torch.logaddexp(logits, logits[:, self.brief].logsumexp(1, keepdim=True))
            logits = torch.where(torch.from_numpy(self.marks[rows] == UNLABELLED).view(-1, 1), either, logits)
        return F.nll_loss(logits, labels, ignore_index=UNLABELLED).lerp(smooth, _SMOOTHING)


@dataclass(frozen=True)
class TimelineModel:
    network: TimelineNetwork

    @classmethod
    def train(cls, steps: list[np.ndarray], marks: list[np.ndarray], classes: int, seed: int) -> Self:
        """Learn from recordings' steps and their classes. If most are unmarked, those are guessed first."""
        settings = OptimiserSettings(batch=12, learning_rate=5e-3, mixed_precision=False, seed=seed)
        objective = _Objective(steps, marks, classes, settings)
        count = min(max(len(objective.labelled) // 16, 100), 1500)
        train_briefly(objective, Schedule(settings, count, count // 10, count))
        return cls(objective.model)

    @classmethod
    def of(cls, state: Mapping[str, np.ndarray]) -> Self:
        with seeded(0):
            network = TimelineNetwork(state["first.weight"].shape[1], len(state["transitions"]))
        network.load_state_dict({name: torch.from_numpy(state[name]) for name in network.state_dict()})
        return cls(network.eval())

    def state(self) -> dict[str, np.ndarray]:
        return {name: value.numpy() for name, value in self.network.state_dict().items()}

    @torch.no_grad()
    def __call__(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a recording's [step] classes, and the [step, class] log probabilities behind them."""
        parts, reach = [], sum(_DILATIONS)
        for first in range(0, len(steps), _STEPS_AT_ONCE):
            start, stop = first - reach, min(first + _STEPS_AT_ONCE, len(steps)) + reach
            inputs = F.pad(
                _inputs(steps[max(0, start) : stop]), (0, 0, max(0, -start), max(0, stop - len(steps)))
            )
            parts.append(self.network(inputs[None])[0, reach:-reach].log_softmax(1).numpy())
        logits = np.concatenate(parts)
        brief, shares = self.network.brief.numpy(), self.network.shares.numpy()
        evidence = logits - np.log(np.where(shares > 0, np.minimum(shares / _RARE, 1), 1))  # favours the rare
        lasting = markov.viterbi(evidence + markov.IMPOSSIBLE * brief, self.network.transitions.numpy())
        return np.where(brief[best := evidence.argmax(1)], best, lasting), logits  # decoding skips brief ones


def interval_rows(
    video: str, duration: float, timeline: np.ndarray, logits: np.ndarray, labels: Sequence[str]
) -> list[Row]:
    """Return a row for each segment of a timeline. Its score is the mean probability of its class."""
    classes, starts, stops = segments(timeline)
    chances = softmax(logits, axis=1)[np.arange(len(timeline)), timeline]
    scores, edges = np.add.reduceat(chances, starts) / (stops - starts), (STEP_SECONDS * starts).tolist()
    edges.append(round(duration, 3) or STEP_SECONDS)
    return [
        Row(video, labels[label], start=start, end=end, score=float(score))
        for label, start, end, score in zip(classes, edges, edges[1:], scores, strict=False)
    ]
