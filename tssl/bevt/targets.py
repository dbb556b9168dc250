"""A run's tokenizer is checked before anything is written, and fitted once the videos are known."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tssl._core import ranks
from tssl._core.artefact import file_digest, write_file
from tssl._core.errors import SettingError, TsslError
from tssl._core.progress import Phase, Progress
from tssl.bevt import codebook, dalle
from tssl.bevt.codebook import Codebook
from tssl.bevt.settings import MaskedSettings
from tssl.bevt.tokenizer import Tokenizer, own_tokenizer
from tssl.encoders.image import load_encoder
from tssl.encoders.video.base import VideoBackbone
from tssl.train.loader import BatchPlan, Loader

CODEBOOK = "codebook.safetensors"
PRIMING_CROPS = 256
_VIDEOS_AT_ONCE = 32


def choose_tokenizer(
    given: Any, backbone: VideoBackbone, settings: MaskedSettings, device: torch.device, progress: Progress
) -> tuple[Tokenizer, str]:
    """Return the tokenizer and a string that identifies it. A codebook has yet to be fitted."""
    # In fp16 an overflow would give a wrong token, which nothing could notice.
    precision, grid = "bf16" if settings.mixed_precision else "fp32", backbone.grid
    if given is None:
        name = settings.codebook_encoder
        encoder = load_encoder(name, None, progress) if name else backbone.image_encoder()
        book = Codebook(encoder, grid, settings.vocabulary or codebook.VOCABULARY)
        tokenizer = Tokenizer(book, book.size, book.vocabulary, device, precision)
        return tokenizer, f"k-means {encoder.info.weights}"
    if settings.codebook_encoder:
        raise SettingError("codebook_encoder is for the k-means tokenizer; leave it or the tokenizer out")
    if isinstance(given, nn.Module):
        return own_tokenizer(given, settings.vocabulary, backbone.info.image_size, grid, device)
    vae = dalle.DalleTokens(Path(given))
    if settings.vocabulary not in (None, vae.vocabulary):
        raise SettingError(
            f"{given} has {vae.vocabulary} tokens, not {settings.vocabulary}; leave vocabulary out"
        )
    precision = precision if device.type == "cpu" else "fp32"  # on CUDA its layers choose fp16 themselves
    tokenizer = Tokenizer(vae, dalle.STRIDE * grid, vae.vocabulary, device, precision)
    return tokenizer, f"DALL-E {file_digest(Path(given))}"


def sample_crops(tokenizer: Tokenizer, loader: Loader, seed: int) -> Tensor:
    """Sample crops for a codebook and for priming from as many videos as possible. All ranks get the same."""
    book, rng, progress = tokenizer.module, np.random.default_rng(seed), loader.collection.progress
    count = book.crops_to_fit if isinstance(book, Codebook) else min(PRIMING_CROPS, tokenizer.vocabulary)
    videos = rng.permutation(loader.collection.splits["train"])[: max(2, count)]
    lengths = loader.collection.clock.lengths[videos, None, None]
    frames = rng.integers(lengths, size=(len(videos), -(-count // len(videos)), 1))
    found = []
    with Phase(progress, "Sampling frames", "videos", len(videos)) as phase:
        for rows in np.array_split(np.arange(len(videos)), max(1, len(videos) // _VIDEOS_AT_ONCE)):
            own, plan = loader.crops(BatchPlan(f"sample/{seed}/{rows[0]}", videos[rows], frames[rows]))
            found.append(ranks.gather(own.to(loader.device), len(plan.videos)).flatten(0, 2).cpu())
            phase.advance(len(rows))
    return torch.cat(found)


def fit_codebook(tokenizer: Tokenizer, crops: Tensor, seed: int, path: Path, resumes: bool) -> None:
    """Fit a k-means tokenizer on these crops and store it; a run that `resumes` reads it instead."""
    book = tokenizer.module
    if not isinstance(book, Codebook):
        return
    if not resumes:
        how = tokenizer.precision or "fp32", tokenizer.device, seed
        ranks.on_first(lambda: write_file(path, safetensors.torch.save(book.fit(crops, *how))))
    try:
        book.load_state_dict(book.state_dict() | safetensors.torch.load_file(path))
    except OSError, RuntimeError, safetensors.SafetensorError:
        raise TsslError(f"{path} is missing or damaged; restore it, or train into a new folder") from None
