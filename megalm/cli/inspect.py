import json
from pathlib import Path
from typing import Annotated, Any

import typer

from megalm.cli.config_options import config_with_data
from megalm.runtime.errors import UserError


def command(
    path: Annotated[
        Path,
        typer.Argument(
            help="A checkpoint, a run folder, a model folder, a prepared corpus, a tokenizer or a config."
        ),
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="For a config.")
    ] = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="List a checkpoint's tensors too.")] = False,
) -> None:
    """Check a checkpoint, run, corpus or tokenizer, and describe it as JSON. Damage gives exit status 2.

    For a config, show a few examples as the model will see them, noise included.

    Example: megalm inspect mbart_quickstart noise.ratio=0.5
    """
    from data_utils.indexed import describe_corpus, is_corpus
    from data_utils.tokenization import describe_tokenizer, is_tokenizer
    from megalm.config import shipped_configs

    is_config = path.suffix.lower() in (".yaml", ".yml") or (
        str(path) in shipped_configs() and not path.exists()
    )
    if overrides and not is_config:
        raise UserError(f"{overrides[0]} is one argument too many: {path} is no config.")
    is_adapter = (path / "adapter_config.json").is_file()  # `open_model` says what to do with one.
    if is_config and not tensors:
        from megalm.training.run import preview

        facts = preview(config_with_data(path, overrides or ()))
    elif path.is_dir() and not is_adapter and (saved := _describe_saved(path, tensors)):
        facts = saved
    elif tensors:
        raise UserError(f"--tensors needs a checkpoint or a run folder, and {path} is neither.")
    elif is_adapter or (path / "config.json").is_file():
        from megalm.convert import open_model

        with open_model(path) as model:
            facts = model.describe()
    elif is_corpus(path) or path.suffix in (".bin", ".idx"):
        facts = describe_corpus(path)
    elif is_tokenizer(path):
        facts = describe_tokenizer(path)
    else:
        problem = (
            "is no checkpoint, run folder, prepared corpus or tokenizer"
            if path.exists()
            else "does not exist"
        )
        raise UserError(f"{path} {problem}.")
    print(json.dumps(facts, indent=2, ensure_ascii=False))
    if damage := [entry["damage"] for entry in facts.get("checkpoints", []) if not entry["intact"]]:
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
        facts = {**describe_checkpoint(checkpoint, tensors=tensors), "intact": True}
        if "run" in checkpoint.manifest.config:  # Otherwise a script built the module, and it has no config.
            facts["model"] = summarize_model(CheckpointModel(checkpoint).config)
        return facts


def _describe_run(path: Path, tensors: bool) -> dict[str, Any]:
    from megalm.checkpoint import CheckpointFolder

    folder = CheckpointFolder.at(path)
    entries = []
    for step in folder.steps():
        try:
            entries.append(_describe_checkpoint(folder.of_step(step), tensors))
        except UserError as error:
            if folder.of_step(step).exists():  # Or else a live run has just pruned it.
                entries.append(
                    {"path": str(folder.of_step(step)), "step": step, "intact": False, "damage": str(error)}
                )
    newest = max((entry["step"] for entry in entries if entry["intact"]), default=None)
    best = {"best": (path / "best").resolve().name} if (path / "best").exists() else {}
    return {"kind": "run", "path": str(path), "step": newest, **best, "checkpoints": entries}
