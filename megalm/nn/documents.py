"""Attention that stays within each of the documents that are packed into a row."""

import functools
import logging
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_log = logging.getLogger(__name__)

_LARGEST_HEAD = 128  # Beyond it, some GPUs have the forward kernel and not the backward one.


class Documents(NamedTuple):
    """`starts` [batch, any] are where each row's documents begin, from 0. Spare ones are the rows' `length`."""

    starts: Tensor
    length: int

    def mask(self) -> Tensor:
        """Causal within each document [batch, 1, seq, seq]."""
        places = torch.arange(self.length, device=self.starts.device).repeat(len(self.starts), 1)
        numbers = torch.searchsorted(self.starts, places, right=True)
        return (numbers.unsqueeze(2) == numbers.unsqueeze(1)).tril().unsqueeze(1)

    def bounds(self) -> Tensor:
        """Where the documents begin in the rows laid end to end, and then where the last ends."""
        rows = torch.arange(len(self.starts), device=self.starts.device).unsqueeze(1) * self.length
        return F.pad((self.starts + rows).flatten(), (0, 1), value=len(rows) * self.length).int()


def flash_by_document(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, rate: float, scale: float
) -> Tensor:
    """Causal flash attention over [batch, heads, seq, head size], with no mask and no work across `bounds`."""
    batch, _, length, _ = query.shape
    tokens = [part.transpose(1, 2).flatten(0, 1).to(value.dtype) for part in (query, key, value)]
    # The operator under torch's varlen_attn, which has no dropout and other arguments in each version.
    mixed = torch.ops.aten._flash_attention_forward(
        *tokens, bounds, bounds, length, length, rate, True, False, scale=scale
    )[0]
    return mixed.unflatten(0, (batch, length)).transpose(1, 2)


@functools.cache
def has_flash_by_document(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the device has that kernel, and it gives the results and gradients of a mask on a small case."""
    if device.type == "meta" or head_size > _LARGEST_HEAD:
        return False
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        documents = Documents(torch.tensor([[0, 5, 24], [0, 1, 17]], device=device), 24)
        waves = torch.arange(2 * 8 * 24 * head_size, device=device).square().remainder(1009).sin()
        whole = waves.view(2, 8, 24, head_size).to(dtype).requires_grad_()
        (query, key, value), scale = whole.split([4, 2, 2], 1), head_size**-0.5

        def with_gradient(mixed: Tensor) -> Tensor:
            (grad,) = torch.autograd.grad(mixed.float().square().sum(), whole, retain_graph=True)
            return torch.cat([mixed.float(), grad.float()], 1)

        try:
            found = with_gradient(flash_by_document(query, key, value, documents.bounds(), 0.0, scale))
        except RuntimeError:  # A CPU, an old GPU, fp32, or a head size that it does not take.
            return False
        query, key, value = query.float(), key.float(), value.float()
        wanted = with_gradient(
            F.scaled_dot_product_attention(query, key, value, documents.mask(), enable_gqa=True)
        )
        agrees = bool((found - wanted).norm() < 0.03 * wanted.norm())
    if not agrees:
        _log.warning(
            "Flash attention by document gives wrong results on this device, so a mask takes its place."
        )
    return agrees
