import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from megalm.cli.config_options import Phase, config_with_data
from megalm.runtime.errors import UserError


def command(
    path: Annotated[
        str, Argument(help="A checkpoint, run folder, model folder, prepared corpus, tokenizer or config.")
    ],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Config keys.")] = None,
    tensors: Annotated[bool, Option("--tensors", help="List a checkpoint's tensors too.")] = False,
    phase: Phase = None,
) -> None:
    """Check a checkpoint, run, corpus or tokenizer, and describe it as JSON. Damage gives exit status 2.

    For a config, show a few examples as the model will see them, noise included. In conversations, the
    tokens that are trained stand between ⟦ and ⟧.

    Example: megalm inspect mbart_quickstart noise.ratio=0.5
    """
    from data_utils.indexed import describe_corpus
    from data_utils.storage import is_url

    if not is_url(path):
        _inspect(Path(path), overrides, tensors, phase)
    elif overrides or tensors or phase:
        raise UserError("Only a prepared corpus is inspected at a URL, and it takes no other argument.")
    else:
        print(json.dumps(describe_corpus(path), indent=2, ensure_ascii=False))


def _inspect(path: Path, overrides: list[str] | None, tensors: bool, phase: str | None) -> None:
    from data_utils.indexed import describe_corpus, is_corpus
    from data_utils.tokenization import describe_tokenizer, is_tokenizer
    from megalm.config import shipped_configs

    is_shipped_config = str(path) in shipped_configs() and not path.exists()
    is_config = is_shipped_config or path.suffix.lower() in (".yaml", ".yml")
    if (overrides or phase) and not is_config:
        raise UserError(
            f"{overrides[0] if overrides else '--phase'} is one argument too many: {path} is no config."
        )
    is_adapter = (path / "adapter_config.json").is_file()  # `open_model` says what to do with one.
    if is_config and not tensors:
        from megalm.training.run import config_of_phase, preview

        description = preview(config_of_phase(config_with_data(path, overrides or ()), phase))
    elif path.is_dir() and not is_adapter and (saved := _describe_saved(path, tensors)):
        description = saved
    elif tensors:
        raise UserError(f"--tensors needs a checkpoint or a run folder, and {path} is neither.")
    elif is_adapter or (path / "config.json").is_file():
        from megalm.convert import open_model

        with open_model(path) as model:
            description = model.describe()
    elif is_corpus(path) or path.suffix in (".bin", ".idx"):
        description = describe_corpus(path)
    elif is_tokenizer(path):
        description = describe_tokenizer(path)
    elif path.exists():
        raise UserError(f"{path} is no checkpoint, run folder, prepared corpus or tokenizer.")
    else:
        raise UserError(f"{path} does not exist.")
    print(json.dumps(description, indent=2, ensure_ascii=False))
    if damage := [entry["damage"] for entry in description.get("checkpoints", []) if not entry["intact"]]:
        raise UserError(" ".join(damage))


def _describe_saved(path: Path, tensors: bool) -> dict[str, Any] | None:
    from megalm.checkpoint import is_checkpoint, is_run

    if is_run(path) or any(path.glob("step_*")):
        return _describe_run(path, tensors)
    return _describe_checkpoint(path, tensors) if is_checkpoint(path) else None


def _describe_checkpoint(path: Path, tensors: bool) -> dict[str, Any]:
    from megalm.checkpoint import describe_checkpoint, open_checkpoint
    from megalm.convert import CheckpointModel, summarize_model

    with open_checkpoint(path) as checkpoint:
        description = {**describe_checkpoint(checkpoint, tensors=tensors), "intact": True}
        if "run" in checkpoint.manifest.config:  # Otherwise a script built the module, and it has no config.
            try:
                description["model"] = summarize_model(CheckpointModel(checkpoint).config)
            except UserError as error:  # A part that is not imported is no damage.
                description["model"] = str(error)
        return description


def _describe_run(path: Path, tensors: bool) -> dict[str, Any]:
    from megalm.checkpoint import CheckpointFolder

    folder = CheckpointFolder.at(path)
    entries = []
    for step in folder.steps():
        checkpoint = folder.of_step(step)
        try:
            entries.append(_describe_checkpoint(checkpoint, tensors))
        except UserError as error:
            if checkpoint.exists():  # Otherwise a live run has just pruned it.
                entries.append({"path": str(checkpoint), "step": step, "intact": False, "damage": str(error)})
    newest = max((entry["step"] for entry in entries if entry["intact"]), default=None)
    best = {"best": (path / "best").resolve().name} if (path / "best").exists() else {}
    return {"kind": "run", "path": str(path), "step": newest, **best, "checkpoints": entries}
