"""To engines and trainers, a video transformer is an encoder whose crops come in clips."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
from torch import Tensor

from tssl._core.artefact import read_json, write_json
from tssl.encoders.files import CONFIG, WEIGHTS
from tssl.encoders.image import FrameEncoder
from tssl.encoders.info import clip_pooling

MAX_FRAMES = 128


class VideoBackbone(FrameEncoder, ABC):
    """Every `frames` consecutive crops are a clip, and each of them gets its clip's feature as its token.

    A clip of one frame is an image. It has a patch embedding of its own, and shares the other weights.
    """

    kind: ClassVar[str]
    tubelet: ClassVar[int]  # the frames of a patch
    usual_frames: ClassVar[int]
    has_cls: ClassVar[bool] = False  # its feature is a CLS token, and not the mean of a map
    grid: int  # the side of the map on which tokens are predicted
    widths: list[int]  # of what `maps` returns

    def __init__(self, image: FrameEncoder, frames: int) -> None:
        self.check_frames(frames)
        super().__init__(self._build(image, frames), replace(image.info, pooling=clip_pooling(frames)))
        self.fps: float | None = None  # of a clip's frames, once it has been trained
        self._source = (image,)  # in a tuple, so that PyTorch does not register it as a submodule
        self.inflate()
        self.eval().requires_grad_(False)

    @classmethod
    @abstractmethod
    def check_frames(cls, frames: int) -> None: ...

    @abstractmethod
    def _build(self, image: FrameEncoder, frames: int) -> Any: ...

    @abstractmethod
    def inflate(self) -> None:
        """Derive the video weights from the image ones, so a still clip equals its frame (Appendix C)."""

    @abstractmethod
    def _image_state(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def patches(self, clips: Tensor) -> Tensor:
        """Embed [clip, frame, size, size, 3] uint8 as [clip, time, row, column, dim] patches."""

    @abstractmethod
    def maps(self, patches: Tensor) -> list[Tensor]:
        """Return the [clip, time, row, column, dim] maps that a decoder reads, the first on the `grid`.

        A model that `has_cls` adds that token, as [clip, dim].
        """

    @property
    def can_split(self) -> bool:
        return True

    def set_frames(self, frames: int) -> None:
        self.check_frames(frames)
        self.info = replace(self.info, pooling=clip_pooling(frames))

    def image_encoder(self) -> FrameEncoder:
        """Return a copy of the image stream as a timm model."""
        image = copy.deepcopy(self._source[0])
        image.model.load_state_dict(self._image_state())
        return image

    def save(self, folder: Path) -> None:
        """Write timm's configuration of the image model with a video entry, and both streams' weights."""
        self._source[0].save(folder)
        video = {"backbone": self.kind, "frames": self.frames, "fps": self.fps}
        write_json(folder / CONFIG, read_json(folder / CONFIG) | {"video": video})
        safetensors.torch.save_model(self.model, str(folder / WEIGHTS))
