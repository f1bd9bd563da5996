"""Checking a conversion: transformers runs the source or the result, megalm runs the other, and the logits match."""

import importlib.util
import logging
from pathlib import Path
from typing import Any

import torch

from megalm.convert.expert_check import ExpertComparison
from megalm.convert.folder import CONFIG, FolderModel
from megalm.convert.published import GENERATION
from megalm.convert.stored import StoredModel
from megalm.families.wrapped import decoded, without_code
from megalm.models import layer_specs
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.files import read_json

_log = logging.getLogger(__name__)

_TOKENS = 48
_TOLERANCE = 1e-3  # Relative to the largest logit. A different order of fp32 sums gives about 1e-6.
_MERGED_ROUNDINGS = 10
_TEXT = "The quick brown fox, 12 years old,\n  jumps."


@torch.no_grad()
def compare_with_transformers(source: StoredModel, written: StoredModel) -> float | None:
    """Return the largest logit error, relative to the largest logit, or None if transformers can run neither side."""
    readable = [
        side for side in (written, source) if isinstance(side, FolderModel) and side.family.model_type
    ]
    if not readable:
        return None
    if importlib.util.find_spec("transformers") is None:
        _log.warning("The logits are not checked, since transformers is not installed.")
        return None
    import transformers

    transformers.logging.disable_progress_bar()
    theirs, config, tolerance = readable[0], source.config, _TOLERANCE
    windows = [spec.window or 0 for spec in layer_specs(config)]
    length = min(_TOKENS + max(windows), config.max_positions or 0)  # A wrong window shows only beyond it.
    tokens = torch.randint(config.vocab_size or 0, (2, length), generator=torch.Generator().manual_seed(0))
    # RoPE scaling shows only far apart, so the positions are spread to beyond the original context.
    reach = min(2 * (config.rotary_original_positions or 0), config.max_positions or 0)
    positions = torch.arange(length).unsqueeze(0) * max(1, reach // length)
    arguments: tuple[torch.Tensor, ...]
    inputs: dict[str, Any]
    if config.has_encoder:
        arguments, inputs = (tokens.flip(1),), {"decoder_input_ids": tokens.flip(1)}
    elif config.is_wrapped:  # Not every model takes positions.
        arguments, inputs = (), {"use_cache": False}
    else:  # Without a mask, transformers takes each jump in the positions for the start of a document.
        arguments, inputs = (
            (positions,),
            {"position_ids": positions, "attention_mask": torch.ones_like(tokens)},
        )
        inputs["use_cache"] = False  # Its cache fails where every layer has linear attention.
    # One model in memory at a time.
    reference = _rounded(_load_in_transformers(theirs, source, transformers), written.dtype)
    experts = ExpertComparison(config.hidden, config.experts)
    if config.experts:
        experts.watch(reference)
    expected = reference(tokens, **inputs).logits
    del reference
    ours = _rounded((source if theirs is written else written).build(), written.dtype)
    if (config.lora_rank or config.ia3) and not (written.config.lora_rank or written.config.ia3):
        tolerance = max(
            _TOLERANCE, _MERGED_ROUNDINGS * torch.finfo(written.dtype).eps
        )  # They were merged first.
    if config.experts:
        experts.settle_ties(ours)
    error = float((ours(tokens, *arguments) - expected).abs().max() / expected.abs().max().clamp(min=1e-30))
    if config.experts and not (expert_error := experts.largest_error(ours)) <= tolerance:
        raise RunFailed(
            f"In {source.path}, an expert's output differs between megalm and transformers {transformers.__version__} "
            f"by {expert_error:.2g} of its size, so nothing was written."
        )
    if not error <= tolerance:
        raise RunFailed(
            f"megalm and transformers {transformers.__version__} differ on {source.path} by {error:.2g} of the "
            "largest logit, so nothing was written."
        )
    _compare_tokenizers(theirs, transformers)
    return error


def _load_in_transformers(stored: StoredModel, source: StoredModel, transformers: Any) -> Any:
    assert isinstance(stored, FolderModel)
    model_class = getattr(transformers, stored.family.write_config(stored.config)["architectures"][0])
    # The comparison is of the weights. Nothing here may depend on the source's kernels or generation settings.
    options = {"dtype": torch.float32, "generation_config": transformers.GenerationConfig()}
    try:
        # megalm has unpacked any quantized weights.
        settings = {key: value for key, value in stored.settings.items() if key != "quantization_config"}
        config = model_class.config_class.from_dict(
            decoded(without_code(settings)), attn_implementation="eager", return_dict=True
        )
        if (weights := stored.files.renamed_weights()) is not None:
            return model_class.from_pretrained(None, config=config, state_dict=weights, **options)
        return model_class.from_pretrained(stored.path, config=config, **options)
    except Exception as error:  # Each check of transformers raises a class of its own.
        raise UserError(
            f"transformers cannot load the model of {source.path}, so nothing was written: {_cause(error)}. "
            "Correct that in its config.json, or skip the comparison with --no-check."
        ) from None


def check_settings_load(folder: Path, source: Path) -> None:
    """Refuse published settings that would keep transformers from loading the export in `folder`."""
    if importlib.util.find_spec("transformers") is None:
        return
    import transformers

    def build_empty_model(folder: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            getattr(transformers, read_json(folder / CONFIG)["architectures"][0])(config)

    loaders: dict[str, Any] = {
        CONFIG: build_empty_model,
        GENERATION: transformers.GenerationConfig.from_pretrained,
    }
    for file, load in loaders.items():
        try:
            load(folder)
        except Exception as error:  # Each check of transformers raises a class of its own.
            raise UserError(
                f"transformers refuses the {file} that came with {source}: {_cause(error)}. Correct that file. "
                "To edit a run's, export it with --format megalm, and then export that folder."
            ) from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _rounded(model: Any, dtype: torch.dtype) -> Any:
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.to(dtype))
    return model.eval()


def _compare_tokenizers(stored: StoredModel, transformers: Any) -> None:
    if stored.tokenizer is None:
        return
    text = "".join(c for c in _TEXT if stored.tokenizer.model != "char" or c in stored.tokenizer.vocab)
    try:
        ids = transformers.AutoTokenizer.from_pretrained(stored.path, trust_remote_code=False)(text).input_ids
    except Exception:  # Each class fails in a way of its own.
        ids = None
    expected = stored.usage.prefix + stored.tokenizer.encode(text)
    if ids and stored.config.has_encoder:  # The layout's tokens depend on the languages.
        special = set(stored.tokenizer.special_tokens.values())
        ids, expected = ([token for token in own if token not in special] for own in (ids, expected))
    elif ids and ids[-1] == stored.tokenizer.eod_id:  # Fine-tuned tokenizers often append it.
        ids.pop()
    if ids != expected:
        _log.warning(
            "transformers does not tokenize as megalm does with these files. Use data_utils.load_tokenizer."
        )
