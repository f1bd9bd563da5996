"""Fetching a model from the Hugging Face hub, once for all the ranks of a job."""

import re
import socket
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from data_utils.hub import (
    HubError,
    Snapshot,
    cached_folder,
    fetch,
    is_hub_name,
    pinned_snapshots,
    split_revision,
)
from megalm.convert.folder import ADAPTER_CONFIG, CONFIG, family_of, refuse_adapter, text_settings
from megalm.convert.tensor_files import WEIGHT_FILES, TensorFiles
from megalm.runtime.errors import UserError
from megalm.runtime.files import read_json
from megalm.runtime.world import World

_COMPANION_FILES = re.compile(
    r"generation_config\.json|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
    r"|tokenizer[^/]*|vocab\.(json|txt)|merges\.txt|[^/]*_tokens[^/]*|s\w+(\.bpe)?\.model"
)
_SMALL_FILES = re.compile(r"[^/]+\.(json|jinja|txt|model|spm|codes|tiktoken)")
_CHOICES = "Give a run folder, a checkpoint, a model folder, or a hub name such as openai-community/gpt2."


def hub_model(name: str, world: World, *, wrapped: bool = False) -> Path:
    """Download a model's config, tokenizer and one copy of its weights, and return their local folder."""
    with pinned_snapshots():
        fetch_for_all_ranks(world, lambda: _fetch_model(name, wrapped))
        return world.each(lambda: _fetch_model(name, wrapped))


def fetch_for_all_ranks(world: World, load: Callable[[], object]) -> None:
    """Run `load` on rank 0, and give every rank the commits that it fetched from the hub.

    Call it within `pinned_snapshots`. One rank of each host downloads what its cache lacks, so that
    the same `load` then needs no network on any rank.
    """
    with pinned_snapshots() as snapshots:

        def load_on_first_rank() -> dict[str, dict]:
            load()
            return {key: asdict(snapshot) for key, snapshot in snapshots.items()}

        def download() -> None:
            for snapshot in snapshots.values():
                try:
                    snapshot.download()
                except HubError as error:
                    raise UserError(
                        f"On {socket.gethostname()}, {snapshot.repository}@{snapshot.commit} {error}. "
                        "Give all hosts access to the hub, or set HF_HOME to a folder that they share."
                    ) from None

        snapshots.update({key: Snapshot(**fields) for key, fields in world.first(load_on_first_rank).items()})
        is_first_on_host = world.place_among(socket.gethostname()).position == 0
        world.each(download if is_first_on_host else lambda: None)


def _fetch_model(name: str, wrapped: bool) -> Path:
    if not is_hub_name(name):
        raise UserError(f"The model {name} does not exist. {_CHOICES}")
    # runs/typo is a mistaken path, and no reason to go online.
    repository, _ = split_revision(name)
    looks_like_a_path = "/" in repository and Path(repository).parent.is_dir()
    if looks_like_a_path and not ((cached := cached_folder(name)) and _has_weights(cached)):
        raise UserError(f"The model {name} does not exist. {_CHOICES}")
    choose_files = partial(_choose_files, wrapped=wrapped)
    try:
        return fetch(
            "model", name, choose_files, _has_weights, cached_if_it_has=CONFIG if looks_like_a_path else None
        )
    except HubError as error:
        raise UserError(
            f"The model {name} is not a folder in {Path.cwd()}, and {error}. {_CHOICES}"
        ) from None


def _has_weights(folder: Path) -> bool:
    try:
        TensorFiles(folder)
    except UserError:
        return False
    return (folder / CONFIG).is_file()


def _choose_files(listing: Snapshot, wrapped: bool) -> list[str]:
    """List the files to download. A model that megalm cannot read is refused before its weights are fetched."""
    if ADAPTER_CONFIG in listing.files:
        refuse_adapter(listing.repository)
    if CONFIG not in listing.files:
        raise HubError(FileNotFoundError(f"the repository has no {CONFIG}"))
    settings = text_settings(read_json(replace(listing, files=[CONFIG]).download() / CONFIG))
    shown_path = Path(listing.repository, CONFIG)
    (family := family_of(settings, shown_path, wrapped=wrapped)).read_config(settings, shown_path)
    if not family.keeps_unknown_fields:
        family.check_fields(settings, shown_path)

    companions = [file for file in listing.files if _COMPANION_FILES.fullmatch(file)]
    return [CONFIG, *companions, *_weight_files(listing)]


def _weight_files(listing: Snapshot) -> list[str]:
    for file in WEIGHT_FILES:
        if file in listing.files:
            return [file]
        if (index := f"{file}.index.json") in listing.files:  # Publishers name the shards in many ways.
            shards = read_json(replace(listing, files=[index]).download() / index).get("weight_map")
            named = set(map(str, shards.values())) if isinstance(shards, dict) else set()
            return [index, *(shard for shard in listing.files if shard in named)]
    raise HubError(FileNotFoundError(f"the repository has no {' or '.join(WEIGHT_FILES)}"))


def transformers_folder(name: str, *, weights: bool = False) -> str:
    """Return a local folder for transformers' `from_pretrained`, so that it does not contact the hub for `name`.

    The model may be of any architecture. Without `weights`, only its config and tokenizer are fetched.
    """
    if Path(name).expanduser().exists() or not is_hub_name(name):
        return name

    def small_files(listing: Snapshot) -> list[str]:
        return [file for file in listing.files if _SMALL_FILES.fullmatch(file)]

    def all_files(listing: Snapshot) -> list[str]:
        return sorted({*small_files(listing), *_weight_files(listing)})

    try:
        folder = fetch("settings", name, small_files, lambda cached: any(cached.glob("*.json")))
        if weights:
            same_commit = f"{split_revision(name)[0]}@{folder.name}"
            folder = fetch("weights", same_commit, all_files, _has_weights)
    except HubError as error:
        raise UserError(f"{name} is not a folder in {Path.cwd()}, and {error}.") from None
    return str(folder)
