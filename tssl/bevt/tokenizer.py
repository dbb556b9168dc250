"""To training, every tokenizer is a function from crops to maps of tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tssl._core.artefact import fingerprint
from tssl._core.errors import SettingError, check_range, one_line
from tssl.bevt.settings import MAX_VOCABULARY
from tssl.engines.base import Engine, TorchEngine
from tssl.engines.choice import float_engine
from tssl.temporal.custom import code_name
from tssl.video import render


@dataclass(frozen=True)
class Tokenizer:
    module: nn.Module  # [crop, size, size, 3] uint8 to [crop, row, column] tokens
    size: int
    vocabulary: int
    device: torch.device
    precision: str | None = None  # None: as it is, since a user's code may branch on its input
    crops: int = 0  # about how many it will see, which decides whether a faster engine pays

    @cached_property
    def _engine(self) -> Engine:
        if self.precision is None:
            return TorchEngine(self.module, "fp32", self.device)
        return float_engine(self.module, self.size, self.precision, self.device, self.crops)

    def __call__(self, crops: Tensor) -> Tensor:
        tokens = torch.from_numpy(self._engine.embed_all(render.squares(crops, self.size))).long()
        if not 0 <= tokens.min() <= tokens.max() < self.vocabulary:
            raise SettingError(
                f"the tokenizer gave tokens from {tokens.min()} to {tokens.max()}, outside a vocabulary of "
                f"{self.vocabulary}; set vocabulary to its number of tokens"
            )
        return tokens


class _FromPixels(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.eval()

    def forward(self, crops: Tensor) -> Tensor:
        return self.module(crops.permute(0, 3, 1, 2) / 255)


def own_tokenizer(
    module: Any, vocabulary: int | None, size: int, grid: int, device: torch.device
) -> tuple[Tokenizer, str]:
    """Wrap and identify a user's module from [image, 3, size, size] in [0, 1] to [image, grid, grid]."""
    if not (vocabulary := vocabulary or getattr(module, "vocabulary", None)):
        raise SettingError(
            "the tokenizer has no `vocabulary` attribute; pass vocabulary=, its number of tokens"
        )
    check_range("vocabulary", vocabulary, 2, MAX_VOCABULARY)
    wrapped = _FromPixels(module).cpu()
    expected = f"[2, 3, {size}, {size}] images to [2, {grid}, {grid}] integers"
    generator = torch.Generator().manual_seed(0)
    example = torch.randint(256, (2, size, size, 3), dtype=torch.uint8, generator=generator)
    try:
        with torch.no_grad():
            tokens = wrapped(example)
            shape, dtype = list(tokens.shape), tokens.dtype
    except Exception as error:  # it is the user's code
        raise SettingError(f"the tokenizer must take {expected}, and failed: {one_line(error)}") from error
    if shape != [2, grid, grid] or tokens.is_floating_point():
        raise SettingError(f"the tokenizer must take {expected}; it gave {shape} of {dtype}")
    weights = [value.double().sum().item() for value in module.state_dict().values()]
    return Tokenizer(wrapped, size, vocabulary, device), f"{code_name(module)} {fingerprint(weights)}"
