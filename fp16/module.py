"""A module with half weights that looks like an fp32 one from outside."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


class FP16_Module(nn.Module):
    """Casts `module`'s weights and floating inputs to `dtype`, and its floating outputs to fp32.

    Buffers keep their type: in bf16, a table of positions could not tell 256 from 257. The state
    dictionary has `module`'s own keys.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype = torch.float16) -> None:
        super().__init__()
        if dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"dtype is {dtype}; use torch.float16 or torch.bfloat16")
        for parameter in module.parameters():
            parameter.data = _cast(parameter.data, dtype)
        self.module = module
        self.dtype = dtype
        self.register_state_dict_post_hook(_drop_prefix)
        self.register_load_state_dict_pre_hook(_add_prefix)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module with half-precision inputs, and return its outputs in fp32."""
        args, kwargs = tree_map_only(Tensor, lambda x: _cast(x, self.dtype), (args, kwargs))
        # Where an fp32 buffer has widened an activation, autocast narrows it again for the next matmul.
        on_gpu = any(parameter.is_cuda for parameter in self.module.parameters())
        widened = any(buffer.is_floating_point() for buffer in self.module.buffers())
        with torch.autocast("cuda" if on_gpu else "cpu", self.dtype, enabled=widened):
            outputs = self.module(*args, **kwargs)
        return tree_map_only(Tensor, lambda x: _cast(x, torch.float32), outputs)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _drop_prefix(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix + "module.", prefix)


def _add_prefix(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, prefix + "module.")


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    state.update({new + key[len(old) :]: state.pop(key) for key in list(state) if key.startswith(old)})
