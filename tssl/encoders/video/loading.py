"""Make a video backbone from an image encoder, or load one that was stored."""

import safetensors.torch

from tssl._core.errors import SettingError
from tssl._core.progress import SILENT, Progress
from tssl.encoders.files import local_files, video_model
from tssl.encoders.image import FrameEncoder, describe, from_folder, load_encoder, loading
from tssl.encoders.video.base import VideoBackbone


def backbone_for(encoder: FrameEncoder) -> type[VideoBackbone]:
    if isinstance(encoder, VideoBackbone):
        return type(encoder)
    if type(encoder.model).__name__ == "SwinTransformer":
        from tssl.encoders.video.swin import VideoSwin

        return VideoSwin
    if encoder.can_split:
        from tssl.encoders.video.timesformer import TimeSformer

        return TimeSformer
    raise SettingError(f"{encoder.info.name} cannot become a video model; give a plain ViT or a Swin")


def as_backbone(encoder: FrameEncoder, frames: int | None = None) -> VideoBackbone:
    """Inflate an image encoder, or reuse a video model. Without `frames`, it takes its usual clip length."""
    if isinstance(encoder, VideoBackbone):
        encoder.set_frames(encoder.frames if frames is None else frames)
        return encoder
    kind = backbone_for(encoder)
    return kind(encoder, kind.usual_frames if frames is None else frames)


def load_model(
    name: str, image_size: int | None = None, progress: Progress = SILENT, projected: bool = False
) -> FrameEncoder:
    """Load an image encoder as `load_encoder` does, or a video model from its folder."""
    files = local_files(name)
    if files is None or not (video := video_model(name)):
        return load_encoder(name, image_size, progress, projected)
    with loading(name):
        image = describe(files, from_folder(files.weights.parent, pretrained=False), 0)
        model = as_backbone(image, video["frames"])
        safetensors.torch.load_model(model.model, files.weights)
    if image_size and image_size != image.info.image_size:
        raise SettingError(
            f"the video model {name} takes {image.info.image_size} px alone; leave image-size out"
        )
    model.fps = video["fps"]
    return model
