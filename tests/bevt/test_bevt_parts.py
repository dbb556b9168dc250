import os

import dall_e
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import BOTH, pixels, shaken
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from scipy.ndimage import binary_opening
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import cosine_similarity

from tssl import TsslError
from tssl.bevt.codebook import Codebook
from tssl.bevt.dalle import DalleTokens
from tssl.bevt.masks import block_mask, nearest_visible, tube_mask
from tssl.bevt.model import MaskedModel
from tssl.bevt.tokenizer import Tokenizer
from tssl.encoders.image import load_encoder
from tssl.encoders.video.loading import as_backbone

CPU = torch.device("cpu")
SEEDS = st.integers(0, 2**32)


@given(SEEDS, st.integers(2, 24), st.floats(0.05, 0.95))
def test_a_mask_has_exactly_its_share(seed, grid, share):
    expected = np.clip(round(share * grid**2), 1, grid**2 - 1)
    assert block_mask(np.random.default_rng(seed), grid, share).sum() == expected


def test_the_paper_s_masks_are_98_positions_in_blocks_of_16_or_more():
    rng = np.random.default_rng(0)
    masks = np.stack([block_mask(rng, 14, 0.5) for _ in range(100)])
    shapes = [(1, height, -(-16 // height)) for height in range(2, 9)]
    in_blocks = np.any([binary_opening(masks, np.ones(shape)) for shape in shapes], axis=0)
    assert set(masks.sum((1, 2))) == {98}
    assert in_blocks.sum() / masks.sum() > 0.995  # now and then the last block is cut to make up the count
    assert masks.any(0).all()


def test_a_tube_is_one_mask_over_half_to_all_of_a_clip():
    rng, lengths = np.random.default_rng(0), set()
    for _ in range(60):
        mask = tube_mask(rng, 8, 14, 0.5)
        (times,) = mask.any((1, 2)).nonzero()
        assert (mask[times[0] : times[-1] + 1] == mask[times[0]]).all()
        lengths.add(len(times))
    assert lengths == {4, 5, 6, 7, 8}


@given(SEEDS)
def test_the_copied_token_is_from_a_nearest_visible_position(seed):
    mask = tube_mask(np.random.default_rng(seed), 4, 5, 0.5)
    copied = nearest_visible(np.arange(100).reshape(4, 5, 5), mask).ravel()
    positions = np.argwhere(np.ones_like(mask))
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    np.testing.assert_allclose(distances[range(100), copied], distances[:, ~mask.ravel()].min(1))
    assert not mask.ravel()[copied].any()


@BOTH
@pytest.mark.parametrize("frames", [1, 4])
def test_masked_pixels_change_no_prediction_and_visible_ones_do(starts, kind, frames):
    model = shaken(MaskedModel(as_backbone(load_encoder(starts[kind]), 4), 5))
    rng, times = np.random.default_rng(0), -(-frames // model.encoder.tubelet)
    mask = torch.from_numpy(np.stack([tube_mask(rng, times, 4, 0.5) for _ in range(2)]))
    hidden = torch.kron(mask, torch.ones(1, frames // times, 8, 8, dtype=torch.bool))[..., None]
    clips = pixels(2 * frames).unflatten(0, (2, frames))
    logits = model(clips, mask)[0]
    assert logits.shape == (mask.sum(), frames // times, 5)
    assert torch.equal(model(torch.where(hidden, 255 - clips, clips), mask)[0], logits)
    assert not torch.allclose(model(torch.where(hidden, clips, 255 - clips), mask)[0], logits)


def test_swin_s_decoder_is_two_transposed_convolutions(starts):
    decoder = shaken(MaskedModel(as_backbone(load_encoder(starts["swin"])), 5)).video.upsample
    fine, coarse = torch.randn(2, 3, 4, 4, 16), torch.randn(2, 3, 2, 2, 32)

    def transposed(x, linear, kernel):
        weight = linear.weight.view(*kernel, 16, -1).permute(4, 3, 0, 1, 2)
        up = F.conv_transpose3d(x.movedim(-1, 1), weight, stride=kernel).movedim(1, -1)
        return up + linear.bias.view(*kernel, 16).repeat(*x.shape[1:4], 1)

    joined = decoder.project(
        torch.cat([decoder.norm(fine), transposed(coarse, decoder.space, (1, 2, 2))], -1)
    )
    found = decoder([fine, coarse], torch.ones(2, 3, 4, 4, dtype=torch.bool)).view(2, 3, 4, 4, 2, 16)
    torch.testing.assert_close(found.movedim(4, 2).flatten(1, 2), transposed(joined, decoder.time, (2, 1, 1)))


@BOTH
def test_the_video_stream_starts_with_the_image_stream_s_predictions(starts, kind):
    model = MaskedModel(as_backbone(load_encoder(starts[kind]), 2), 5)
    shaken(model.encoder), shaken(model.image)
    model.inflate()
    frame, mask = pixels(1)[None], torch.from_numpy(tube_mask(np.random.default_rng(0), 1, 4, 0.5))[None]
    video = model(frame.expand(1, 2, -1, -1, -1), mask.expand(1, 2 // model.encoder.tubelet, -1, -1))[0]
    torch.testing.assert_close(video[-8:, -1], model(frame, mask)[0][:, 0])


@BOTH
def test_priming_starts_from_a_flat_patch_and_the_nearest_class_mean(starts, kind):
    model, dark = MaskedModel(as_backbone(load_encoder(starts[kind])), 3), torch.arange(8) % 2
    crops = (pixels(8) // 16 + 200 * dark.view(-1, 1, 1, 1)).byte()
    tokens = dark.view(8, 1, 1).expand(8, 4, 4)
    model.prime(crops, tokens)
    everything, flat = torch.ones(8, 1, 4, 4, dtype=torch.bool), crops[:, ::8, ::8].float().mean((0, 1, 2))

    def unmasked(images):
        maps = model.encoder.maps(model.encoder.patches(images[:, None]))
        return model.image.classify(model.image.rows(maps, everything))

    assert torch.equal(unmasked(crops).argmax(-1).view(8, 4, 4), tokens)
    torch.testing.assert_close(
        model(crops[:, None], everything)[0], unmasked(flat.expand(8, 32, 32, 3)), atol=1e-3, rtol=0
    )


@BOTH
def test_the_codebook_finds_kinds_of_patch_and_assigns_by_cosine(starts, kind):
    book = Codebook(load_encoder(starts[kind]), 4, 2)
    dark = torch.arange(16) % 2
    crops = (pixels(16) // 16 + 200 * dark.view(-1, 1, 1, 1)).byte()
    book.load_state_dict(book.state_dict() | book.fit(crops, "fp32", CPU, 0))
    tokens = Tokenizer(book, book.size, 2, CPU)(crops).flatten()
    rows = (book.patches(crops) - book.mean).flatten(0, 2)
    assert tokens.tolist() == cosine_similarity(rows, book.centroids).argmax(1).tolist()
    assert adjusted_rand_score(tokens, dark.repeat_interleave(16)) == 1


@pytest.fixture(scope="module")
def vae():
    """Return the makers' architecture at its smallest, with random weights."""
    torch.manual_seed(0)
    return dall_e.Encoder(n_hid=64, n_blk_per_group=1, vocab_size=512)


@pytest.mark.parametrize("name", ["encoder.pkl", "state.pt", "state.safetensors"])
def test_dall_e_s_tokens_are_its_package_s(tmp_path, vae, name):
    stored = vae if name == "encoder.pkl" else vae.state_dict()
    (save_file if name.endswith("safetensors") else torch.save)(stored, tmp_path / name)
    crops = pixels(1, 256 if name == "encoder.pkl" else 16)
    expected = vae(0.8 * crops.permute(0, 3, 1, 2) / 255 + 0.1).argmax(1)
    tokens = DalleTokens(tmp_path / name)(crops)
    assert tokens.shape[1] == crops.shape[1] // 8
    assert (tokens == expected).float().mean() > 0.99


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: None, "is no file"),
        (lambda: b"<html>", "is damaged or is no checkpoint"),
        (lambda: [1, 2], "holds no encoder of DALL-E"),
        (lambda: torch.nn.Linear(2, 2).state_dict(), "holds no encoder of DALL-E"),
        (
            lambda: dall_e.Decoder(n_init=8, n_hid=64, n_blk_per_group=1, vocab_size=512),
            "is DALL-E's decoder",
        ),
        (MakesAFolder, "holds pickled code"),
    ],
)
def test_a_wrong_tokenizer_file_is_refused_and_runs_nothing(tmp_path, content, message):
    path, stored = tmp_path / "encoder.pkl", content()
    if stored is not None:
        path.write_bytes(stored) if isinstance(stored, bytes) else torch.save(stored, path)
    with pytest.raises(TsslError, match=message):
        DalleTokens(path)
    assert not os.path.exists("made")
