"""Fetching a model from the Hugging Face hub."""

import re
from contextlib import suppress
from pathlib import Path

from data_utils.hub import could_not_fetch, is_hub_name
from megalm.convert._folder import CHAT_TEMPLATE, CONFIG, GENERATION, family_of
from megalm.convert._tensor_files import WEIGHT_FILES, TensorFiles
from megalm.errors import UserError
from megalm.files import read_json

_TOKENIZER = re.compile(r"tokenizer.*|vocab\.(json|txt)|merges\.txt|.*_tokens.*\.json|s\w+(\.bpe)?\.model")


def hub_model(name: str) -> Path:
    """A local folder with the repository's config, tokenizer and one copy of its weights."""
    choices = "Give a run folder, a checkpoint, a model folder, or a hub name such as openai-community/gpt2."
    # runs/typo is a mistaken path, and no reason to go online.
    if not is_hub_name(name) or ("/" in name and Path(name).parent.is_dir()):
        if (cached := _cached(name)) is None:
            raise UserError(f"The model {name} does not exist. {choices}")
        return cached
    try:
        return _download(name)
    except UserError:
        raise
    except Exception as error:  # Besides its own errors, the client lets those of its HTTP library through.
        if (cached := _cached(name)) is not None:
            return cached
        raise UserError(
            f"The model {name} is not a folder in {Path.cwd()}, and {could_not_fetch(error)}. {choices}"
        ) from None


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(UserError, ValueError):
        if isinstance(config := try_to_load_from_cache(name, CONFIG), str):
            TensorFiles(Path(config).parent)
            return Path(config).parent
    return None


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    present = [file for file in list_repo_files(name) if "/" not in file]
    config = Path(hf_hub_download(name, CONFIG))
    settings = read_json(config)
    family_of(settings, Path(name, CONFIG)).read_config(settings, Path(name, CONFIG))  # Before any gigabytes.
    for file in present:
        if file in (GENERATION, CHAT_TEMPLATE) or _TOKENIZER.fullmatch(file):
            hf_hub_download(name, file)
    for stem, suffix in (file.split(".") for file in WEIGHT_FILES):
        pattern = rf"{stem}(-\d+-of-\d+)?\.{suffix}(\.index\.json)?"
        if [hf_hub_download(name, file) for file in present if re.fullmatch(pattern, file)]:
            break
    return config.parent
