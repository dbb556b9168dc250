"""Find the files of an encoder that is given as a folder, a checkpoint, a timm name or a Hugging Face id."""

import difflib
import os
import re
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
TOKENIZERS = ("tokenizer.model", "tokenizer.json")  # SigLIP 2 has both, and the first loads 20 times as fast
_PROCESSOR = "preprocessor_config.json"
_WEIGHT_FILES = (WEIGHTS, "pytorch_model.bin")  # OpenAI's smaller CLIPs have only the second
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
        others = (
            [self.config.with_name(name) for name in (CONFIG, _PROCESSOR, *TOKENIZERS)] if self.config else []
        )
        for file in filter(Path.exists, [self.weights, *others]):
            file.copy_into(folder)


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
    weights = next(filter(Path.is_file, map(path.joinpath, _WEIGHT_FILES)), None)
    if not (weights and (path / CONFIG).is_file()):
        raise TsslError(f"the encoder folder {path} needs timm's {CONFIG} and {WEIGHTS}; add them")
    return EncoderFiles(str(path), weights, path / CONFIG)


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


def _from_hub(repository: str, progress: Progress, *files: str) -> Path:
    """Return the local path of a repository's file, and download it only if it is not on this machine.

    Of several `files`, the first that the repository has is taken.
    """
    import huggingface_hub

    for file in files:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, file), str):
            return Path(cached)
    try:
        size = huggingface_hub.hf_hub_download(repository, files[0], dry_run=True).file_size or 0
        progress.note(f"Downloading {files[0]} of {repository} from huggingface.co ({size / 1e6:,.1f} MB).")
        return Path(huggingface_hub.hf_hub_download(repository, files[0]))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        if files[1:] and isinstance(error, huggingface_hub.errors.EntryNotFoundError):
            return _from_hub(repository, progress, *files[1:])
        raise TsslError(
            f"cannot download the encoder {repository} ({one_line(error)}); check the name and the "
            "connection, or give a folder that holds the model"
        ) from None


def _hub_files(name: str, progress: Progress, tokenizers: tuple[str, ...] = ()) -> EncoderFiles | None:
    """Return the files of a Hugging Face id, and fetch one of `tokenizers`. A mistyped path is not sent."""
    hub = _HUB_ID.fullmatch(name)
    if not (hub and (hub[1] or not (os.path.isdir(hub["owner"]) or name.endswith(_CHECKPOINT_SUFFIXES)))):
        return None
    if "model_type" in read_json(config := _from_hub(hub["id"], progress, CONFIG)):
        for files in filter(None, [(_PROCESSOR,), tokenizers]):
            _from_hub(hub["id"], progress, *files)
    return EncoderFiles(name, _from_hub(hub["id"], progress, *_WEIGHT_FILES), config)


def find_text_model(name: str, progress: Progress) -> EncoderFiles:
    """Return the files of a model with both towers. This needs neither timm nor PyTorch."""
    if files := local_files(name) or _hub_files(name, progress, TOKENIZERS):
        return files
    raise TsslError(
        f"unknown text model {name!r}; give the Hugging Face id or the folder of a SigLIP or CLIP model, "
        "or timm's name for one of Google's or OpenAI's"
    )


def find_files(name: str, progress: Progress) -> EncoderFiles:
    import timm

    if files := local_files(name) or _hub_files(name, progress):
        return files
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
    return EncoderFiles(name, _from_hub(pretrained.hf_hub_id, progress, WEIGHTS), timm_name=True)
