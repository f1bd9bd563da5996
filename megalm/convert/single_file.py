"""A lone file of plain mBART or BART weights under transformers' names, as YANMTT saves them."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from data_utils.tokenization import Tokenizer
from megalm.convert.folder import CONFIG, FolderModel
from megalm.convert.tensor_files import TensorFiles
from megalm.families.bart import LAYOUT
from megalm.families.base import ACTIVATIONS, their_choice
from megalm.runtime.errors import UserError


class SingleFileModel(FolderModel):
    """One file of weights. Its config is inferred from the tensors, and `stated` has the keys that cannot be."""

    def __init__(self, path: Path, stated: Mapping[str, Any]) -> None:
        try:
            files = TensorFiles(path)
        except UserError as error:
            raise UserError(
                f"{error} Give the folder of a model, with its {CONFIG} or its checkpoints."
            ) from None
        shapes = {name.removeprefix("model."): shape for name, shape in files.shapes.items()}
        table = shapes.get("shared.weight") or shapes.get("encoder.embed_tokens.weight", ())
        firsts = [shapes.get(f"{stack}.layers.0.fc1.weight", ()) for stack in ("encoder", "decoder")]
        positions = shapes.get("encoder.embed_positions.weight", ())
        if any(len(shape) != 2 for shape in (table, positions, *firsts)):
            raise UserError(
                f"{path} is a file, and holds no plain mBART. Give the folder of the model, with its {CONFIG} or "
                "its checkpoints."
            )
        if "heads" not in stated:
            raise UserError(
                f"{path} does not tell its number of attention heads. Give it as model.heads, or to `megalm import` "
                "as --heads."
            )
        settings = {
            "model_type": "mbart" if "encoder.layer_norm.weight" in shapes else "bart",
            "vocab_size": table[0],
            "d_model": table[1],
            "max_position_embeddings": positions[0] - 2,
            "scale_embedding": stated.get("scale_embedding", False),
            "activation_function": their_choice(stated.get("activation", "gelu"), ACTIVATIONS),
            LAYOUT: stated.get("token_layout", "mbart"),
        }
        for stack, first in zip(("encoder", "decoder"), firsts, strict=True):
            settings[f"{stack}_layers"] = sum(
                bool(re.fullmatch(rf"{stack}\.layers\.\d+\.fc1\.weight", n)) for n in shapes
            )
            settings[f"{stack}_ffn_dim"] = first[0]
            settings[f"{stack}_attention_heads"] = stated.get(f"{stack}_heads", stated["heads"])
        super().__init__(path, settings, files)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return None
