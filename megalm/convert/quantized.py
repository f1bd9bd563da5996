"""Reading the quantized weights of published models as floating-point ones: block-wise FP8, and MXFP4."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megalm.convert.tensor_files import TensorFiles
from megalm.runtime.errors import UserError

_FP8_SCALES = "_scale_inv"
_MX_BLOCKS, _MX_SCALES = "_blocks", "_scales"
_MX_BLOCK_SIZE, _MX_EXPONENT_BIAS = 32, 127
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Of the three bits below the sign.


def open_tensor_files(folder: Path, settings: Mapping[str, Any], text_model: bool = False) -> TensorFiles:
    """The tensors of a model folder, unpacked if the `settings` of its config.json say that they are quantized."""
    if not (quantization := settings.get("quantization_config")):
        return TensorFiles(folder, text_model)
    if quantization["quant_method"] == "mxfp4":
        return _MXFP4Files(folder, text_model)
    return _FP8Files(folder, text_model, quantization.get("weight_block_size") or (128, 128))


def _powers_of_two(exponents: Tensor) -> Tensor:
    """The values of E8M0 scales, which are stored as bytes."""
    return (exponents.float() - _MX_EXPONENT_BIAS).exp2()


class _UnpackedFiles(TensorFiles):
    """It lists each quantized tensor as the bf16 one that it stands for, and hides the tensors that it is made of."""

    def __init__(self, folder: Path, text_model: bool) -> None:
        super().__init__(folder, text_model)
        self._unpacked: set[str] = set()

    def _stand_for(self, name: str, shape: tuple[int, ...], *packed: str) -> None:
        for own in packed:
            del self.shapes[own], self.dtypes[own]
        self.shapes[name], self.dtypes[name] = shape, torch.bfloat16
        self._unpacked.add(name)

    def _refuse(self, scales: str, name: str) -> UserError:
        return UserError(f"In {self._folder}, the scales {scales} do not fit the quantized tensor {name}.")

    def renamed_weights(self) -> dict[str, Tensor]:
        return {name: self.read(name) for name in self.shapes}

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> Tensor:
        if name not in self._unpacked:
            return super().read(name, slices)
        return self._unpack(name, slices or (slice(None),) * len(self.shapes[name]))

    def _unpack(self, name: str, slices: tuple[slice, ...]) -> Tensor:
        raise NotImplementedError


class _FP8Files(_UnpackedFiles):
    """Each block of a matrix has one scale, as in DeepSeek-V3."""

    def __init__(self, folder: Path, text_model: bool, block: Any) -> None:
        super().__init__(folder, text_model)
        if not (
            isinstance(block, list | tuple)
            and len(block) == 2
            and all(type(n) is int and n > 0 for n in block)
        ):
            raise UserError(
                f"{folder}: weight_block_size is {block!r:.80}, but it must be two whole numbers."
            )
        self._block = tuple(block)
        for scales in [name for name in self.shapes if name.endswith(_FP8_SCALES)]:
            shape = self.shapes.get(name := scales.removesuffix(_FP8_SCALES), ())
            blocks = tuple(-(-size // step) for size, step in zip(shape[-2:], self._block, strict=False))
            if len(shape) < 2 or self.shapes[scales] != (*shape[:-2], *blocks):
                raise self._refuse(scales, name)
            self._stand_for(name, shape, scales)

    def _unpack(self, name: str, slices: tuple[slice, ...]) -> Tensor:
        rows, columns = (
            torch.arange(size, device="cpu")[own] // step
            for size, own, step in zip(self.shapes[name][-2:], slices[-2:], self._block, strict=True)
        )
        scales = TensorFiles.read(self, name + _FP8_SCALES)[slices[:-2]]
        scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
        return TensorFiles.read(self, name, slices).float() * scales[..., rows, :][..., columns]


class _MXFP4Files(_UnpackedFiles):
    """gpt-oss's experts, packed as [experts, outputs, blocks, 16 bytes] and unpacked as [experts, inputs, outputs].

    A byte holds two 4-bit floats, the low bits first, and each block of 32 shares a power of two.
    """

    def __init__(self, folder: Path, text_model: bool) -> None:
        super().__init__(folder, text_model)
        for blocks in [name for name in self.shapes if name.endswith(_MX_BLOCKS)]:
            shape, name = self.shapes[blocks], blocks.removesuffix(_MX_BLOCKS)
            if shape[3:] != (_MX_BLOCK_SIZE // 2,) or self.shapes.get(name + _MX_SCALES) != shape[:3]:
                raise self._refuse(name + _MX_SCALES, blocks)
            self._stand_for(name, (shape[0], shape[2] * _MX_BLOCK_SIZE, shape[1]), blocks, name + _MX_SCALES)

    def _unpack(self, name: str, slices: tuple[slice, ...]) -> Tensor:
        experts, inputs, outputs = slices
        packed, exponents = (
            TensorFiles.read(self, name + end, (experts, outputs)) for end in (_MX_BLOCKS, _MX_SCALES)
        )
        magnitudes = torch.tensor(_FP4_MAGNITUDES, device="cpu")
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()
        values = torch.cat([magnitudes, -magnitudes])[codes]
        return (values * _powers_of_two(exponents).unsqueeze(-1)).flatten(-2)[..., inputs].mT
