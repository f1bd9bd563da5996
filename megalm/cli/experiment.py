import argparse
import importlib
import importlib.util
import json
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from megalm.cli.launch_options import Launch
from megalm.frontends import Parser
from megalm.runtime.errors import EXIT_FINISHED, UserError

if TYPE_CHECKING:
    from megalm.runtime.world import World

_BEST, _FORCE = {"load_best": True}, {"force": False}
_SPLIT, _VALID, _TEST = {"split": "test"}, {"eval_split": "valid"}, {"test_split": "test"}
# Each verb's help and default arguments. They repeat `Experiment`'s, so that --help need not import torch.
VERBS: dict[str, tuple[str, dict[str, Any]]] = {
    "train": ("Train, or resume from the newest checkpoint.", {**_VALID, "train_split": "train"}),
    "evaluate": ("Score a split.", {**_SPLIT, **_BEST}),
    "predict": ("Write a split's predictions.", {**_SPLIT, "enable_metrics": False, **_BEST, **_FORCE}),
    "combine_pred": ("Join predictions to inputs, and write the HTML report.", {**_SPLIT, **_FORCE}),
    "train_and_evaluate": ("train, then evaluate.", {**_VALID, **_TEST, **_BEST}),
    "hp_step": ("train, then predict, combine_pred and analyze_all on the validation split.", _VALID | _BEST),
    "full_step": ("Like hp_step, and on the test split too.", {**_VALID, **_TEST, **_BEST, **_FORCE}),
    "analyze": (
        "Run one analyzer, from its own config files.",
        {"config_filenames": ..., **_BEST, **_SPLIT, **_FORCE},  # `...` marks a required option.
    ),
    "analyze_all": ("Run every analyzer of the config.", {**_BEST, **_SPLIT, **_FORCE}),
    "console_inference": ("Try the model in a shell.", {"load_best": False, "ckpt_name": None}),
    "hp_tune": ("Search hyperparameters. Start it several times to share the trials.", _VALID),
}
_OPTION_HELP = {
    "split": "The split to work on.",
    "train_split": "The split to train on.",
    "eval_split": "The split to validate on.",
    "test_split": "The split to test on.",
    "load_best": "Load the best checkpoint instead of the newest.",
    "enable_metrics": "Score the predictions too.",
    "force": "Redo work that is already finished.",
    "config_filenames": "The analyzer's config files, as A,B.",
    "ckpt_name": "Load the checkpoint of this name.",
}
_HANG_SECONDS = 1800


def command() -> None:
    """Train, predict, analyse and tune from Jsonnet configs."""


def _parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"it is {text!r}, and must be true or false")
    return text.lower() in ("true", "1")


def _parse_nproc(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"it is {text!r}, and must be a whole number above 0")
    return int(text)


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def _add_common(parser: argparse.ArgumentParser) -> None:
    """Add the options that may come before or after the verb."""

    def add(name: str, text: str, **options: Any) -> None:
        parser.add_argument(*_spellings(name), help=text, default=argparse.SUPPRESS, **options)

    add("configs", "Jsonnet, JSON or YAML files, combined left to right.", metavar="A,B")
    add("debug_mode", "Use few examples, and track nothing.", action="store_true")
    add(
        "include_package",
        "A module or .py file of your classes. Repeatable.",
        action="append",
        metavar="NAME",
    )
    add("nproc", "Start this many ranks on this host.", type=_parse_nproc, metavar="N")
    add("hostfile", "Start ranks over ssh. Each line is `[user@]host slots=N`.", metavar="FILE")


def make_parser() -> tuple[Parser, dict[str, Parser]]:
    """Return the command's parser, and each verb's parser by name."""
    example = "Example: megalm experiment --configs model.jsonnet,data.jsonnet"
    parser = Parser(
        "megalm experiment", description=command.__doc__, epilog=f"{example} full_step", allow_abbrev=False
    )
    _add_common(parser)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for verb, (text, defaults) in VERBS.items():
        needed = "".join(f" --{name} FILE" for name, default in defaults.items() if default is ...)
        verb_parser = verbs.add_parser(
            verb, help=text, description=text, epilog=f"{example} {verb}{needed}", allow_abbrev=False
        )
        for name, default in defaults.items():
            options = {"default": default, "required": default is ..., "help": _OPTION_HELP[name]}
            if default not in (..., None):
                options["help"] += f" By default {str(default).lower()}."
            if isinstance(default, bool):
                options |= {"type": _parse_bool, "nargs": "?", "const": True, "metavar": "true|false"}
            verb_parser.add_argument(*_spellings(name), **options)
        _add_common(verb_parser)
    return parser, verbs.choices


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    parser, _ = make_parser()
    options = vars(parser.parse_args(arguments))
    if "configs" not in options:
        parser.error("--configs is missing")
    return options


def _import_user_module(name: str) -> None:
    folder, module = os.path.split(name.removesuffix(".py")) if name.endswith(".py") else ("", name)
    sys.path.insert(0, os.path.abspath(folder))
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"--include_package is {name}, and there is no such module.") from None


def _open(options: dict[str, Any], world: "World") -> Any:
    from megalm.experiment import Experiment

    for name in options.get("include_package", ()):
        _import_user_module(name)
    return Experiment(options["configs"], debug_mode="debug_mode" in options, world=world)


def _ranks_per_trial() -> int | None:
    if (gpus := os.environ.get("APP_HPT_RES_PER_TRIAL_GPU", "1").strip()) == "0":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    return int(gpus) if gpus.isdecimal() and int(gpus) > 1 and torch.cuda.is_available() else None


def main(arguments: Sequence[str]) -> int:
    options, started = parse(arguments), time.time()
    verb, nproc, hostfile = options["verb"], options.get("nproc"), options.get("hostfile")
    verb_arguments = {name: options[name] for name in VERBS[verb][1]}
    if verb == "hp_tune" and not (nproc or hostfile or Launch().is_rank):
        nproc = _ranks_per_trial()
    exported = [name for name in os.environ if name.startswith("APP_")] if hostfile else None
    launch = Launch(nproc, hostfile, export=exported)
    if launch.starts_ranks:
        from megalm.runtime.world import World

        _open(options, World(alone=True)).check(launch.ranks)
        command = ["experiment", verb, f"--configs={options['configs']}"]
        command += [f"--{name}={value}" for name, value in verb_arguments.items() if value is not None]
        command += [f"--include_package={name}" for name in options.get("include_package", ())]
        if "debug_mode" in options:
            command.append("--debug_mode")
        return launch.start(command, _HANG_SECONDS, started)

    def work(world: "World", set_hang_timeout: Callable[[float], None]) -> int:
        from megalm.runtime.hardware import keep_freed_memory

        if world.size > 1:
            set_hang_timeout(_HANG_SECONDS)
        if world.device.type == "cpu":
            keep_freed_memory()
        results = getattr(_open(options, world), verb)(**verb_arguments)
        if results is not None and world.rank == 0:
            not_finite = [k for k, v in results.items() if isinstance(v, float) and not math.isfinite(v)]
            print(json.dumps({**results, **dict.fromkeys(not_finite)}), flush=True)  # JSON has no NaN.
        return EXIT_FINISHED

    return launch.join(work)
