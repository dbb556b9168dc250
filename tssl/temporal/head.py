"""A trained head is stored as `head.json`, `head.safetensors`, and what its read-out has fitted."""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tssl._core.artefact import (
    PathLike,
    discard,
    file_digest,
    finished_manifest,
    located,
    write_file,
    write_manifest,
)
from tssl._core.errors import TsslError
from tssl._core.tensors import safetensors_bytes
from tssl.cache.reader import FeatureCache
from tssl.cache.spec import CacheSpec
from tssl.cache.streams import MOVING, TEXT, TOKENS
from tssl.temporal.custom import CustomCode, ModelFactory
from tssl.temporal.model import TemporalModel
from tssl.temporal.settings import MOTION_SHARES, TemporalSettings
from tssl.temporal.tasks.base import PretextTask

WEIGHTS = "head.safetensors"
_LEAST_VARIETY = 0.1  # so that appearance always counts for something


def write_weights(path: Path, model: torch.nn.Module) -> str:
    """Store a model's state, and return the file's digest."""
    state = {name: value.detach().cpu().contiguous().clone() for name, value in model.state_dict().items()}
    write_file(path, safetensors.torch.save(state))
    return file_digest(path)


def read_weights(path: Path, digest: str) -> dict[str, torch.Tensor]:
    if not path.is_file() or file_digest(path) != digest:
        raise TsslError(f"{path} is missing or damaged; restore it, or train with --overwrite")
    return safetensors.torch.load_file(path)


def _readout_path(folder: Path, digest: str) -> Path:
    return folder / f"readout-{digest}.safetensors"


def write_readout(folder: Path, fitted: dict[str, np.ndarray]) -> str:
    """Store what the read-out has fitted, under a name of its own, and return the file's digest."""
    data = safetensors_bytes(fitted)
    write_file(_readout_path(folder, digest := hashlib.sha256(data).hexdigest()[:16]), data)
    return digest


def discard_other_readouts(folder: Path, digest: str) -> None:
    discard(*set(folder.glob("readout-*.safetensors")) - {_readout_path(folder, digest)})


def stream_fields(settings: TemporalSettings, spec: CacheSpec) -> dict[str, Any]:
    """Return the manifest's fields that say which of a cache's streams a head reads."""
    spec = spec if settings.motion and settings.text_weight else replace(spec, text=None)
    own = {"spec": asdict(replace(spec, trained_on=()))} | ({} if settings.motion else {"streams": [TOKENS]})
    return spec.requirements() | own


def head_fields(settings: TemporalSettings, spec: CacheSpec, digests: Iterable[str]) -> dict[str, Any]:
    """Return the manifest's fields for a head that trains on `spec`'s tokens of the videos in `digests`."""
    return {
        "settings": asdict(settings),
        **stream_fields(settings, spec),
        "trained_on": sorted(set(digests)),
        "encoder_trained_on": spec.trained_on,
    }


@dataclass(frozen=True)
class Head:
    path: Path
    model: TemporalModel
    settings: TemporalSettings  # with nothing left to derive
    manifest: dict[str, Any]
    # This is empty in a head of format 1 or of joint training, whose scaling is fitted to each collection.
    fitted: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    remembered: dict[Any, Any] = field(default_factory=dict, repr=False)  # the read-out's latest results
    embedders: dict[str, Any] = field(
        default_factory=dict, repr=False
    )  # `tssl.embed` keeps one for each device

    @classmethod
    def load(
        cls,
        path: PathLike | Head,
        model: ModelFactory | None = None,
        device: torch.device | str = "cpu",
        tasks: Sequence[PretextTask] = (),
    ) -> Head:
        """Load a head. No code is stored, so pass your own `model` again, and your `tasks` to score them."""
        if isinstance(path, Head):
            path.model.to(device)
            return path
        return cls.read(located(path, "head"), CustomCode(model, None, tasks), device)

    @classmethod
    def read(cls, path: Path, code: CustomCode, device: torch.device | str) -> Head:
        manifest = finished_manifest(path, "head")
        weights = read_weights(path / WEIGHTS, manifest["weights"])
        if manifest["model"] and code.model is None:
            raise TsslError(
                f"{path} was trained with your own model, {manifest['model']}; "
                "load it in Python with tssl.Head.load(path, model=...)"
            )
        settings = TemporalSettings.of(manifest["settings"])
        with torch.random.fork_rng([]):
            network = TemporalModel(manifest["tokens"]["dim"], settings, code)
        wanted = network.state_dict()  # it lacks the user's loss and tasks unless `code` has them
        weights = {k: v for k, v in weights.items() if k in wanted or not k.startswith("custom.")}
        try:
            network.load_state_dict(weights)
        except RuntimeError:
            raise TsslError(f"{path} does not fit this code; pass what it was trained with") from None
        digest = manifest.get("readout")
        fitted = read_weights(_readout_path(path, digest), digest) if digest else {}
        return cls(
            path, network.to(device).eval(), settings, manifest, {k: v.numpy() for k, v in fitted.items()}
        )

    @property
    def pretext(self) -> dict[str, Any]:
        """Return the final pretext scores, under "train" and, if any videos were held out, "unseen"."""
        return self.manifest["pretext"]

    @property
    def key(self) -> list[Any]:
        """Return all that decides this head's features."""
        manifest = self.manifest
        optional = filter(None, map(manifest.get, ("text", "readout")))
        return [manifest["weights"], manifest["settings"], *optional]

    def copy_to(self, folder: Path) -> None:
        """Copy the weights and the manifest into a new folder, from which this head loads again."""
        folder.mkdir()
        shutil.copyfile(self.path / WEIGHTS, folder / WEIGHTS)
        if digest := self.manifest.get("readout"):
            shutil.copyfile(_readout_path(self.path, digest), _readout_path(folder, digest))
        write_manifest(folder, "head", **self.manifest)

    def check_fits(self, spec: CacheSpec, name: object) -> None:
        spec.check_serves(self.manifest, self.path, "head", name)

    def has_seen(self, cache: FeatureCache, video_ids: list[str]) -> np.ndarray:
        """Return a mask of the videos that the head trained on. They are recognised by their content."""
        return cache.among(video_ids, self.manifest["trained_on"])

    @torch.no_grad()
    def embed_clips(self, component: str, clips: np.ndarray) -> np.ndarray:
        """Turn [clip, 8, dim] tokens into a [clip, width] component, in fp32 so that all machines agree."""
        tokens = torch.from_numpy(clips).to(next(self.model.parameters()).device).float()
        return self.model.read_out(tokens, component).cpu().numpy()

    def _appearance_scale(self) -> float:
        """Return how much appearance counts against motion, by the share of the static energy that varies.

        If the training videos all show one scene, the differences in appearance that remain rarely matter.
        """
        if not (self.settings.adapt_weight and "static statistics" in self.fitted):
            return 1.0
        constant, varying = np.square(self.fitted["static statistics"]).sum(1).tolist()
        return 2 * max(_LEAST_VARIETY, varying / (constant + varying))

    def fused_weights(self) -> dict[str, float]:
        """Return each component's weight in the fused feature. Those of appearance come first."""
        settings = self.settings
        text = {TEXT: settings.text_weight} if f"{TEXT} axes" in self.fitted else {}
        temporal = {name: share * settings.temporal_weight for name, share in self.component_shares().items()}
        return {"static": 1.0} | text | temporal

    def component_shares(self) -> dict[str, float]:
        """Return each component's share of the temporal feature, leaving out one that no loss trained."""
        settings, own_loss = self.settings, self.manifest["loss"] or self.manifest.get("tasks")
        if settings.motion:
            shares = {name.removesuffix("_share"): getattr(settings, name) for name in MOTION_SHARES}
            shares = {
                name: share for name, share in shares.items() if share and f"{name} axes" in self.fitted
            }
            total, scale = sum(shares.values()), self._appearance_scale()
            shares = {
                name: share / total / (1 if name == MOVING else scale) for name, share in shares.items()
            }
            return shares or {"order": 1.0}
        if not settings.change_width or not settings.contrast:
            return {"order": 1.0}
        if not (own_loss or any(task.weight for task in self.model.tasks)):
            return {"change": 1.0}
        return {"order": settings.order_share, "change": 1 - settings.order_share}
