"""Find the files of an encoder that is given as a folder, a checkpoint, a timm name or a Hugging Face id."""

import difflib
import os
import re
import shutil
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read once, when huggingface_hub is imported

from tssl._core.artefact import file_digest, fingerprint, finished_manifest, read_json, read_manifest
from tssl._core.errors import TsslError, one_line
from tssl._core.progress import Progress
from tssl.encoders.info import DEFAULT_ENCODER

WEIGHTS, CONFIG = "model.safetensors", "config.json"
VIDEO_MODEL = "video"  # A video model is stored in this subfolder of its image stream's folder.
METADATA = "videos.json"  # This file describes the videos that a run on pixels has read.
_HUB_ID = re.compile(r"(hf[-_]hub:)?(?P<id>(?P<owner>\w[\w.-]*)/[\w.-]+)")
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".tar", ".bin", ".safetensors")


@dataclass(frozen=True)
class EncoderFiles:
    name: str  # as a cache records it
    weights: Path
    config: Path | None = None
    part: str = ""  # of a checkpoint: "student" in file.pth#student
    timm_name: bool = False

    def digest(self) -> str:
        digest = file_digest(self.weights)
        return fingerprint([digest, self.part]) if self.part else digest

    def copy_to(self, folder: Path) -> None:
        folder.mkdir()
        processor = self.config and self.config.with_name("preprocessor_config.json")
        for file in (self.weights, self.config, processor):
            if file and file.exists():
                shutil.copyfile(file, folder / file.name)


def local_files(name: str) -> EncoderFiles | None:
    """Return the encoder's files if `name` is a path on this machine, and None otherwise."""
    path = Path(os.path.abspath(name))
    if not name or not path.exists():
        file, _, part = name.rpartition("#")
        found = os.path.isfile(file)
        return EncoderFiles(str(path), Path(os.path.abspath(file)), part=part) if found else None
    if not path.is_dir():
        return EncoderFiles(str(path), path)
    if (path / "encoder.json").is_file():
        finished_manifest(path, "encoder")
    if not ((path / WEIGHTS).is_file() and (path / CONFIG).is_file()):
        raise TsslError(f"the encoder folder {path} needs timm's {CONFIG} and {WEIGHTS}; add them")
    return EncoderFiles(str(path), path / WEIGHTS, path / CONFIG)


def video_model(name: str) -> dict[str, Any] | None:
    """Return the "backbone", "frames" and "fps" of the video model in the folder `name`, if it holds one."""
    config = read_json(path) if name and os.path.isfile(path := Path(name, CONFIG)) else None
    return config.get("video") if isinstance(config, dict) else None


def trained_on(name: str, weights: str) -> tuple[str, ...]:
    """Return digests of the videos that an encoder and its ancestors learned from, if tssl trained it."""
    if not (os.path.isabs(name) and os.path.exists(name)):
        return ()
    file = Path(name, WEIGHTS) if os.path.isdir(name) else Path(name)
    folders = file.parents[: 2 if file.parent.name == VIDEO_MODEL else 1]
    for folder, kind in product(folders, ("encoder", "classifier")):
        if (folder / f"{kind}.json").is_file() and file.is_file() and file_digest(file) == weights:
            if "trained_on" in (manifest := read_manifest(folder, kind)):
                return tuple(manifest["trained_on"])
            # Before 0.3.0, a run recorded only which videos it had read.
            videos = read_json(folder / METADATA) if (folder / METADATA).is_file() else {}
            return tuple(sorted({video["digest"] for video in videos.values()}))
    return ()


def _from_hub(repository: str, file: str, progress: Progress) -> Path:
    """Return the local path of a repository's file, and download it only if it is not on this machine."""
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):
        return Path(cached)
    progress.note(f"Downloading {file} of {repository} from huggingface.co.")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise TsslError(
            f"cannot download the encoder {repository} ({one_line(error)}); check the name and the "
            "connection, or give a folder that holds the model"
        ) from None


def find_files(name: str, progress: Progress) -> EncoderFiles:
    import timm

    if local := local_files(name):
        return local
    hub = _HUB_ID.fullmatch(name)
    # A mistyped path is not sent to the hub.
    if hub and (hub[1] or not (os.path.isdir(hub["owner"]) or name.endswith(_CHECKPOINT_SUFFIXES))):
        config = _from_hub(hub["id"], CONFIG, progress)
        if "model_type" in read_json(config):
            _from_hub(hub["id"], "preprocessor_config.json", progress)
        return EncoderFiles(name, _from_hub(hub["id"], WEIGHTS, progress), config)
    try:
        pretrained = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known architecture with an unknown tag
        pretrained = None
    if pretrained is None or not pretrained.hf_hub_id:
        close = difflib.get_close_matches(name, timm.list_pretrained(), n=1) or [DEFAULT_ENCODER]
        raise TsslError(
            f"unknown encoder {name!r}; give a pretrained timm name, such as {close[0]}, "
            "a Hugging Face id, or the path of a model's folder or checkpoint"
        )
    return EncoderFiles(name, _from_hub(pretrained.hf_hub_id, WEIGHTS, progress), timm_name=True)
