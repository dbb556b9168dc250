import copy

import pytest
import timm
import torch
from helpers import BOTH, pixels, save_encoder, shaken
from hypothesis import example, given
from hypothesis import strategies as st
from torchvision.models.video.swin_transformer import ShiftedWindowAttention3d, SwinTransformer3d

from tssl import TsslError
from tssl.encoders.image import load_encoder
from tssl.encoders.info import BACKBONE_ENCODERS
from tssl.encoders.video.loading import as_backbone, load_model
from tssl.encoders.video.windows import WindowAttention


@BOTH
def test_real_weights_inflate_to_the_image_model_on_a_still_clip(data, kind):
    name, frame = BACKBONE_ENCODERS[kind], pixels(1, 224)
    video = as_backbone(load_encoder(name))
    with torch.no_grad():
        expected = timm.create_model(name, pretrained=True, num_classes=0).eval()(video.normalised(frame))
    assert video.kind == kind
    torch.testing.assert_close(video(frame.expand(video.frames, -1, -1, -1))[:1], expected, atol=1e-4, rtol=0)


@BOTH
@pytest.mark.parametrize("frames", [2, 6, 32])
def test_inflation_follows_the_image_stream_at_any_length(starts, kind, frames):
    video, frame = shaken(as_backbone(load_encoder(starts[kind]), frames)), pixels(1)
    still, image = frame.expand(frames, -1, -1, -1), video.image_encoder()
    assert not torch.allclose(video(still)[:1], image(frame), atol=1e-3)
    video.inflate()
    torch.testing.assert_close(video(still), image(frame).expand(frames, -1), atol=1e-5, rtol=0)


@BOTH
def test_the_image_stream_is_its_timm_model(starts, kind):
    video, frames = shaken(as_backbone(load_encoder(starts[kind]))), pixels(3)
    ours = video.maps(video.patches(frames[:, None]))[len(video.widths) - 1][:, 0]
    theirs = video.image_encoder().model.forward_features(video.normalised(frames))
    torch.testing.assert_close(ours, theirs if kind == "swin" else theirs[:, 1:].view_as(ours))


@example(8, 1, True)
@example(8, 2, True)
@given(st.sampled_from([1, 3, 4, 8]), st.sampled_from([1, 2, 3, 6, 9]), st.booleans())
def test_window_attention_is_torchvision_s(times, side, shifted):
    arguments = 8, [4, 3, 3], [2, 1, 1] if shifted else [0, 0, 0], 2
    ours, theirs = shaken(WindowAttention(*arguments)), ShiftedWindowAttention3d(*arguments)
    theirs.load_state_dict(theirs.state_dict() | ours.state_dict())
    x = torch.randn(2, times, side, side, 8, requires_grad=True)
    results = [
        [y := module(x), *torch.autograd.grad(y.square().mean(), [x, *module.parameters()])]
        for module in (ours, theirs)
    ]
    torch.testing.assert_close(*results)


def test_video_swin_is_torchvision_s_model(starts):
    video, clips = shaken(as_backbone(load_encoder(starts["swin"]), 32)), pixels(64)
    theirs = SwinTransformer3d([2, 4, 4], 8, [2, 2, 2], [1, 2, 4], [8, 2, 2]).eval()
    theirs.head = torch.nn.Identity()
    theirs.load_state_dict(theirs.state_dict() | video.model.swin.state_dict())
    expected = theirs(video.normalised(clips).unflatten(0, (2, 32)).transpose(1, 2))
    torch.testing.assert_close(video(clips)[::32], expected)


def test_timesformer_is_a_plain_loop_of_divided_attention(encoder):
    video, clip = shaken(as_backbone(load_encoder(encoder), 3)), pixels(3)
    net, vit = video.model, video.model.vit
    x = net.video_embed(video.normalised(clip)) + vit.pos_embed[:, 1:] + net.times
    cls = (vit.cls_token + vit.pos_embed[:, :1])[0]
    for block in vit.blocks:
        time = block.time
        x = x + torch.stack([time.out(time.attn(time.norm(place[None])))[0] for place in x.unbind(1)], 1)
        change = torch.cat([block.attn(block.norm1(torch.cat([cls, frame])[None])) for frame in x])
        cls, x = cls + change[:, :1].mean(0), x + change[:, 1:]
        cls, x = (part + block.mlp(block.norm2(part)) for part in (cls, x))
    torch.testing.assert_close(video(clip), vit.norm(cls).expand(3, -1))
    torch.testing.assert_close(video.maps(video.patches(clip[None]))[0].flatten(2, 3)[0], vit.norm(x))


@BOTH
def test_a_stored_model_is_the_same_wherever_it_is_cut(tmp_path, starts, kind):
    video, clips = shaken(as_backbone(load_encoder(starts[kind]), 4)), pixels(8)
    video.save(tmp_path)
    loaded = load_model(str(tmp_path))
    for cut in range(2 if kind == "timesformer" else 6):
        torch.testing.assert_close(loaded.last_blocks(loaded.first_blocks(clips, cut), cut), video(clips))
    torch.testing.assert_close(video(clips[4:]), video(clips)[4:])  # clips do not see each other
    assert as_backbone(copy.deepcopy(loaded), 8)(clips).shape == (8, video.info.dim)
    with pytest.raises(TsslError, match="is a video model"):
        load_encoder(str(tmp_path))
    with pytest.raises(TsslError, match="takes 32 px alone"):
        load_model(str(tmp_path), 64)


@pytest.mark.parametrize(
    ("kind", "frames"), [("swin", 7), ("swin", 24), ("swin", 0), ("timesformer", 1), ("timesformer", 500)]
)
def test_a_clip_length_that_does_not_fit_is_refused(starts, kind, frames):
    with pytest.raises(TsslError, match=f"takes .* got frames={frames}"):
        as_backbone(load_encoder(starts[kind]), frames)


def test_a_cnn_is_refused(tmp_path):
    with pytest.raises(TsslError, match="cannot become a video model"):
        as_backbone(load_encoder(save_encoder(tmp_path, "test_resnet", {})))
