"""Compute attention by the fastest route for the device and the precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

_CACHED_PAIRS = 2**21


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Attend over [group, head, patch, channel] tensors, with one `bias` for all groups.

    On a CPU, PyTorch's fused kernel is slow in bf16 and has no gradient for a bias. Plain products on as many
    groups as stay in the cache are about three times as fast.
    """
    bias = bias if bias is None else bias.to(q.dtype)
    if not q.is_cpu or torch.compiler.is_exporting():
        return F.scaled_dot_product_attention(q, k, v, bias)
    size, mixed = max(1, _CACHED_PAIRS // (q.shape[1] * q.shape[2] ** 2)), []
    for queries, keys, values in zip(*(x.contiguous().split(size) for x in (q, k, v)), strict=True):
        scores = (queries * q.shape[-1] ** -0.5) @ keys.mT
        mixed.append((scores if bias is None else scores.add_(bias)).softmax(-1) @ values)
    return torch.cat(mixed)
