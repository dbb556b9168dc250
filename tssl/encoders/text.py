"""The text tower of SigLIP or CLIP runs in NumPy, because importing PyTorch takes longer than a query.

Of its table of tokens, which is most of the model, only the rows that a text needs are read.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np

from tssl._core.artefact import read_json
from tssl._core.errors import SettingError, TsslError, one_line
from tssl.encoders.aligned import FAMILIES, Tower
from tssl.encoders.files import TOKENIZERS, EncoderFiles

MAX_CHARACTERS = 2000  # a longer text is refused before it is tokenised
_TABLE, _POSITIONS = "embeddings.token_embedding.weight", "embeddings.position_embedding.weight"
_TEXTS_AT_ONCE = 8
_DTYPES = {"F32": "<f4", "F16": "<f2", "I64": "<i8"}
# SigLIP's own logit is for a whole caption among thousands, so a few right words stay far below 0.
_SIGLIP_MATCH = -5.0
_CLIP_MATCH = 0.25  # a cosine, since CLIP learns no bias


def _activated(x: np.ndarray, name: str) -> np.ndarray:
    """Apply the activation. This may overwrite `x`."""
    if name == "gelu":
        from scipy.special import ndtr

        return x * ndtr(x)
    inner = x * (0.851 if name == "quick_gelu" else 0.035677408 * x * x + 0.797884561)
    x *= 0.5
    x += np.multiply(np.tanh(inner, out=inner), x, out=inner)
    return x


def _read_weights(path: Path) -> dict[str, np.ndarray]:
    """Return a model's weights. Plain safetensors are mapped, since its library copies all that it reads."""
    if path.suffix == ".safetensors":
        file = np.asarray(np.memmap(path, np.uint8, "r"))
        start = 8 + int.from_bytes(file[:8], "little")
        tensors = {k: v for k, v in json.loads(file[8:start].tobytes()).items() if "data_offsets" in v}
        if all(tensor["dtype"] in _DTYPES for tensor in tensors.values()):
            return {
                name: file[start:][slice(*tensor["data_offsets"])]
                .view(_DTYPES[tensor["dtype"]])
                .reshape(tensor["shape"])
                for name, tensor in tensors.items()
            }
    from tssl.encoders.checkpoints import read_checkpoint

    return {name: value.float().numpy() for name, value in read_checkpoint(path, []).items()}


def _tokenizer(folder: Path, padding: int) -> tuple[Callable[[str], list[int]], int]:
    """Return the function from a text to its tokens, and the padding token. A typed "<eos>" stays text."""
    pieces, described = (folder / name for name in TOKENIZERS)
    if pieces.exists():
        from sentencepiece import SentencePieceProcessor

        processor = SentencePieceProcessor(str(pieces), add_eos=True)
        return processor.encode, processor.pad_id()
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(described))
    padding, tokenizer.encode_special_tokens = (tokenizer.padding or {}).get("pad_id", padding), True
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: tokenizer.encode(text).ids, padding


class TextEncoder:
    """This maps texts to the vectors of `get_text_features` in `transformers`. Threads may share it."""

    def __init__(self, files: EncoderFiles) -> None:
        config = read_json(files.config) if files.config else {}
        if config.get("model_type") not in FAMILIES:
            raise TsslError(
                f"{files.name} has no text tower that tssl knows; "
                "give a whole SigLIP or CLIP model as `transformers` saves it"
            )
        self.name, self.causal = files.name, config["model_type"] == "clip"
        try:
            self._tower = Tower.of(config, "text")
            padding = (config.get("text_config") or {}).get("pad_token_id", 1)
            self._tokenize, self._padding = _tokenizer(files.weights.parent, padding)
            weights = _read_weights(files.weights)
            self._table = weights.pop(f"text_model.{_TABLE}")
            self._weights = {
                name.removeprefix("text_model."): value.astype(np.float32, copy=False)
                for name, value in weights.items()
                if not name.startswith(("vision_model.", "visual_"))
            }
            self.length = len(self._weights[_POSITIONS])
        except TsslError:
            raise
        except Exception as error:  # the tokenizers raise plain exceptions
            raise TsslError(
                f"cannot load the text tower of {files.name} ({one_line(error)}); "
                f"it needs whole weights and its {TOKENIZERS[1]}"
            ) from None

    @cached_property
    def digest(self) -> str:
        """Return a digest of the biases, which tell one model from another without a read of it all."""
        biases = (self._weights[key].tobytes() for key in sorted(self._weights) if key.endswith("bias"))
        return hashlib.sha256(b"".join(biases) + self._weights[_POSITIONS].tobytes()).hexdigest()[:16]

    def logits(self, cosines: np.ndarray) -> np.ndarray:
        """Return the model's logits for cosines of images and texts, shifted so that a match is above 0."""
        scale = np.exp(self._weights["logit_scale"]).item()
        if self.causal:
            return scale * (cosines - _CLIP_MATCH)
        return scale * cosines + self._weights["logit_bias"].item() - _SIGLIP_MATCH

    def token_ids(self, text: str) -> list[int]:
        """Both families were trained on lower case. A text that does not fit is refused, and never cut."""
        if not (plain := " ".join(text.encode(errors="replace").decode().lower().split())):
            raise SettingError("the text is empty; give a few words, such as 'someone pours a drink'")
        if len(plain) > MAX_CHARACTERS or len(ids := self._tokenize(plain)) > self.length:
            raise SettingError(
                f"the text {plain[:40]!r}... is too long, since {self.name} reads {self.length} tokens "
                f"(about {self.length * 3 // 4} English words); shorten it"
            )
        return ids

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        product = (self._weights[f"{name}.weight"] @ x.reshape(-1, x.shape[-1]).T).T  # the faster order
        product += self._weights.get(f"{name}.bias", 0)
        return product.reshape(*x.shape[:-1], -1)

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = x - x.mean(-1, keepdims=True)
        x *= (np.vecdot(x, x)[..., None] / x.shape[-1] + self._tower.epsilon) ** -0.5
        return x * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]

    def _layer(self, x: np.ndarray, name: str, rows: slice) -> np.ndarray:
        """Return these rows of a transformer layer's output for [text, token, width]."""
        normed = self._norm(x, f"{name}.layer_norm1")
        q, k, v = (
            self._linear(some, f"{name}.self_attn.{part}_proj")
            .reshape(*some.shape[:2], self._tower.heads, -1)
            .swapaxes(1, 2)
            for part, some in (("q", normed[:, rows]), ("k", normed), ("v", normed))
        )
        logits = q @ k.mT * q.shape[-1] ** -0.5
        if self.causal:
            logits[..., ~np.tri(x.shape[1], dtype=bool)[rows]] = -np.inf
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        mixed = (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(1, 2).reshape(x[:, rows].shape)
        x = x[:, rows] + self._linear(mixed, f"{name}.self_attn.out_proj")
        hidden = self._linear(self._norm(x, f"{name}.layer_norm2"), f"{name}.mlp.fc1")
        return x + self._linear(_activated(hidden, self._tower.activation), f"{name}.mlp.fc2")

    def _embed(self, texts: Sequence[list[int]]) -> np.ndarray:
        """Embed texts of equally many tokens. Both families read a text's vector at its last token."""
        x = self._table[np.array(texts)].astype(np.float32)
        x += self._weights[_POSITIONS][: x.shape[1]]
        depth = sum(key.endswith("layer_norm1.bias") for key in self._weights)
        for index in range(depth):
            x = self._layer(x, f"encoder.layers.{index}", slice(-1 if index == depth - 1 else 0, None))
        return self._linear(
            self._norm(x[:, 0], "final_layer_norm"), "text_projection" if self.causal else "head"
        )

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return [text, dim]. SigLIP was trained with padding, which changes its vectors; CLIP ignores it."""
        tokens = list(map(self.token_ids, texts))
        if self.causal:
            return np.concatenate([self._embed([ids]) for ids in tokens])
        padded = (ids + [self._padding] * (self.length - len(ids)) for ids in tokens)
        return np.concatenate(list(map(self._embed, batched(padded, _TEXTS_AT_ONCE, strict=False))))
