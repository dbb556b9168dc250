"""Use DALL-E's discrete VAE as a tokenizer, through its makers' `dall-e` package."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tssl._core.errors import TsslError
from tssl.encoders.checkpoints import read_checkpoint, state_mismatches

STRIDE = 8  # pixels per token: 256 px give 32 x 32
_WAY_OUT = "give DALL-E's encoder.pkl, or its state_dict"


class _Inert:
    """This stands in for each class in the makers' pickled module, so that reading it runs none of them."""


_PICKLED = [
    (_Inert, "dall_e.encoder.Encoder"),
    (_Inert, "dall_e.encoder.EncoderBlock"),
    (_Inert, "dall_e.decoder.Decoder"),
    (_Inert, "dall_e.decoder.DecoderBlock"),
    (_Inert, "dall_e.utils.Conv2d"),
    (_Inert, "torch.nn.modules.activation.ReLU"),
    (_Inert, "torch.nn.modules.container.Sequential"),
    (_Inert, "torch.nn.modules.linear.Identity"),
    (_Inert, "torch.nn.modules.pooling.MaxPool2d"),
    (_Inert, "torch.nn.modules.upsampling.Upsample"),
]


def _state(stored: Any) -> Any:
    if not isinstance(stored, _Inert):
        return stored
    inner = vars(stored)["_modules"].items()
    named = {f"{name}.{key}": value for name, module in inner for key, value in _state(module).items()}
    return vars(stored)["_parameters"] | named


class DalleTokens(nn.Module):
    """Map [crop, size, size, 3] uint8 to [crop, size / 8, size / 8] tokens."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not path.is_file():
            raise TsslError(f"the tokenizer {path} is no file; {_WAY_OUT}, or leave it out for k-means")
        try:
            import dall_e
        except ImportError:
            raise TsslError(f"reading {path} needs the dall-e package; install the `dalle` extra") from None
        stored = read_checkpoint(path, _PICKLED)
        try:
            state = {name: value.detach() for name, value in _state(stored).items()}
            self.vocabulary, hidden = len(state["blocks.output.conv.w"]), len(state["blocks.input.w"])
            blocks = len({name.split(".")[2] for name in state if name.startswith("blocks.group_1.")})
            self.encoder = dall_e.Encoder(n_hid=hidden, n_blk_per_group=blocks, vocab_size=self.vocabulary)
        except AttributeError, KeyError, TypeError, ZeroDivisionError:
            raise TsslError(f"{path} holds no encoder of DALL-E; {_WAY_OUT}") from None
        if faults := state_mismatches(state, self.encoder.state_dict()):
            if self.vocabulary == 6:
                raise TsslError(f"{path} is DALL-E's decoder; {_WAY_OUT}")
            raise TsslError(f"{path} does not fit DALL-E's encoder: {faults}; {_WAY_OUT}")
        self.encoder.load_state_dict(state)
        self._map_pixels = dall_e.map_pixels
        self.eval().requires_grad_(False)

    def forward(self, crops: Tensor) -> Tensor:
        return self.encoder(self._map_pixels(crops.permute(0, 3, 1, 2).to(torch.float32) / 255)).argmax(1)
