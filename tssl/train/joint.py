"""`tssl pretrain-joint` is the paper's own method: it trains the encoder and the head together (Eq. 5)."""

from dataclasses import asdict, replace
from typing import Any, ClassVar, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from tssl._core.artefact import PathLike, write_manifest
from tssl._core.errors import TsslError
from tssl._core.settings import named_options
from tssl.temporal import samplers
from tssl.temporal.batches import Batch, Clips
from tssl.temporal.custom import NO_CODE
from tssl.temporal.head import WEIGHTS, head_fields, write_weights
from tssl.temporal.model import TemporalModel
from tssl.temporal.objective import loss_terms, no_scores, task_scores
from tssl.train.collection import Collection
from tssl.train.frames import FrameObjective, TrainedEncoder, train_encoder
from tssl.train.loader import BatchPlan
from tssl.train.run import TrainingRun
from tssl.train.settings import JointOptions, JointSettings


class JointObjective(FrameObjective):
    """A video gives a clip for each pretext task, and a second view of the first for Eq. 2 and 4."""

    method: ClassVar = "joint"
    not_worse: ClassVar = None

    def new_modules(self, dim: int, collection: Collection, settings: Any) -> dict[str, nn.Module]:
        modules = super().new_modules(dim, collection, settings)
        head = TemporalModel(dim, settings.for_head().derived(collection.fps, collection.train_lengths))
        if collection.train_lengths.max() < (frames := min(t.min_frames for t in head.tasks if t.weight)):
            raise TsslError(f"no video has the {frames} frames that a pretext task needs; keep more frames")
        self.tasks = [task for task in head.tasks if task.weight or task is head.tasks[0]]
        return modules | {"head": head}

    def plan(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> BatchPlan:
        lengths, steady = self.lengths[videos], self.loader.collection.clock.steady[videos]
        plain, clips, targets = samplers.window_clips(rng, lengths, self.window), [], {}
        for task in self.tasks:  # a video that is too short for a task gives a plain clip, and no target
            clips.append(plain.copy())
            accepted = targets[f"{task.name} accepts"] = task.accepts(lengths, steady)
            clips[-1][accepted], found = task.sample(rng, lengths[accepted])
            targets[task.name] = np.zeros_like(found, shape=(len(videos), *found.shape[1:]))
            targets[task.name][accepted] = found
        return BatchPlan(key, videos, np.stack([clips[0], *clips], axis=1), targets)

    def of_tokens(self, tokens: Tensor, plan: BatchPlan) -> dict[str, Any]:
        head, scores = self.model.head, dict[str, float]()
        found: dict[str, Clips | None] = {task.name: None for task in head.tasks}
        for number, task in enumerate(self.tasks):
            clip = number + 1 if number else 0  # clip 1 is the second view of clip 0
            rows = np.flatnonzero(plan.targets[f"{task.name} accepts"])
            if len(rows) and task.weight:
                targets = torch.from_numpy(plan.targets[task.name][rows]).to(self.device)
                origin = plan.videos[rows], plan.frames[rows, clip], np.ones_like(rows)
                found[task.name] = Clips(tokens[rows, clip], *origin, targets)
                scores |= {} if head.training else task_scores(head, task, tokens[rows, clip], targets)
        frames, temporal = super().of_tokens(tokens, plan), loss_terms(head, Batch(found))
        loss = temporal["loss"] + self.settings.contrast * frames["loss"]
        return frames | temporal | scores | {"loss": loss}

    def write(self, run: TrainingRun) -> str:
        head, kept, collection = self.model.head, run.manifest["kept"], self.loader.collection
        if self.settings.total_steps(self.epoch_clips) and not kept["step"]:
            raise TsslError(
                f"no step of {run.folder} was kept, so it has no head; lower encoder_rate, with --overwrite"
            )
        info = replace(collection.spec.encoder, name=str(run.folder.absolute()), weights=super().write(run))
        spec = replace(collection.spec, encoder=info, trained_on=tuple(collection.trained_on()))
        digests = (collection.metadata[video].digest for video in collection.splits["train"])
        manifest = head_fields(head.settings, spec, digests) | NO_CODE.names() | {"step": kept["step"]}
        manifest["pretext"] = {
            split: {"videos": len(videos)} | {name: kept[split].get(name) for name in no_scores(head)}
            for split, videos in collection.splits.items()
        }
        manifest |= {"asked": asdict(self.settings.for_head()), "data": run.manifest["data"]}
        write_manifest(run.folder, "head", **manifest, weights=write_weights(run.folder / WEIGHTS, head))
        return info.weights


@named_options
def pretrain_joint(
    videos: PathLike, out: PathLike, *, dataset: PathLike | None = None, **options: Unpack[JointOptions]
) -> TrainedEncoder:
    """Train an encoder and a head together into the folder `out`, or resume the run that is there."""
    return train_encoder(videos, out, dataset, JointSettings.of(options), options, JointObjective)
