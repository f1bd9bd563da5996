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

_BEST, _VALID, _TEST = {"load_best": True}, {"eval_split": "valid"}, {"test_split": "test"}
# As `Experiment` has them. They stand here too, so that --help needs no torch.
VERBS: dict[str, tuple[str, dict[str, Any]]] = {
    "train": ("Train, or go on from the newest checkpoint.", {**_VALID, "train_split": "train"}),
    "evaluate": ("Score a split.", {"split": "test", **_BEST}),
    "predict": (
        "Write a split's predictions.",
        {"split": "test", "enable_metrics": False, **_BEST, "force": False},
    ),
    "combine_pred": (
        "Join predictions to inputs, and write the HTML report.",
        {"split": "test", "force": False},
    ),
    "train_and_evaluate": ("train, then evaluate.", {**_VALID, **_TEST, **_BEST}),
    "hp_step": (
        "train, then predict, combine_pred and analyze_all on the validation split.",
        {**_VALID, **_BEST},
    ),
    "full_step": ("As hp_step, on the test split too.", {**_VALID, **_TEST, **_BEST, "force": False}),
    "analyze": (
        "Run one analyzer, from its own config files.",
        {"config_filenames": ..., **_BEST, "split": "test", "force": False},
    ),
    "analyze_all": ("Run every analyzer of the config.", {**_BEST, "split": "test", "force": False}),
    "console_inference": ("Try the model in a shell.", {"load_best": False, "ckpt_name": None}),
    "hp_tune": ("Search hyperparameters. Start it several times to share the trials.", _VALID),
}
_MEANINGS = {
    "split": "The split to work on.",
    "train_split": "The split to train on.",
    "eval_split": "The split to validate on.",
    "test_split": "The split to test on.",
    "load_best": "Take the best checkpoint, and not the newest.",
    "enable_metrics": "Score the predictions too.",
    "force": "Do again what is finished already.",
    "config_filenames": "The analyzer's config files, as A,B.",
    "ckpt_name": "Take the checkpoint of this name.",
}
_HANG_SECONDS = 1800


def command() -> None:
    """Train, predict, analyse and tune from Jsonnet configs."""


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"it is {text!r}, and must be true or false")
    return text.lower() in ("true", "1")


def _ranks(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"it is {text!r}, and must be a whole number above 0")
    return int(text)


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def _add_common(parser: argparse.ArgumentParser) -> None:
    """They may stand before or after the verb."""

    def add(name: str, text: str, **options: Any) -> None:
        parser.add_argument(*_spellings(name), help=text, default=argparse.SUPPRESS, **options)

    add("configs", "Jsonnet, JSON or YAML files, combined left to right.", metavar="A,B")
    add("debug_mode", "Use few examples, and track nothing.", action="store_true")
    add(
        "include_package",
        "A module or .py file that registers your classes. It may be repeated.",
        action="append",
        metavar="NAME",
    )
    add("nproc", "Start this many ranks on this host.", type=_ranks, metavar="N")
    add("hostfile", "Start ranks over ssh, by lines of `[user@]host slots=N`.", metavar="FILE")


def make_parser() -> tuple[Parser, dict[str, Parser]]:
    """That of the command, and that of each verb."""
    example = "Example: megalm experiment --configs model.jsonnet,data.jsonnet"
    parser = Parser(
        "megalm experiment", description=command.__doc__, epilog=f"{example} full_step", allow_abbrev=False
    )
    _add_common(parser)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for verb, (text, defaults) in VERBS.items():
        needed = "".join(f" --{name} FILE" for name, default in defaults.items() if default is ...)
        own = verbs.add_parser(
            verb, help=text, description=text, epilog=f"{example} {verb}{needed}", allow_abbrev=False
        )
        for name, default in defaults.items():
            flag: Any = (
                {"type": _truth, "nargs": "?", "const": True, "metavar": "true|false"}
                if isinstance(default, bool)
                else {}
            )
            text = _MEANINGS[name] + f" By default {str(default).lower()}." * (default not in (..., None))
            own.add_argument(*_spellings(name), default=default, required=default is ..., help=text, **flag)
        _add_common(own)
    return parser, verbs.choices


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    parser, _ = make_parser()
    options = vars(parser.parse_args(arguments))
    if "configs" not in options:
        parser.error("--configs is missing")
    return options


def _include(name: str) -> None:
    folder, module = (
        (os.path.dirname(name), os.path.basename(name)[:-3]) if name.endswith(".py") else ("", name)
    )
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
        _include(name)
    return Experiment(options["configs"], debug_mode="debug_mode" in options, world=world)


def _ranks_of_a_trial() -> int | None:
    if (gpus := os.environ.get("APP_HPT_RES_PER_TRIAL_GPU", "1").strip()) == "0":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    return int(gpus) if gpus.isdecimal() and int(gpus) > 1 and torch.cuda.is_available() else None


def main(arguments: Sequence[str]) -> int:
    options, started = parse(arguments), time.time()
    verb, nproc, hostfile = options["verb"], options.get("nproc"), options.get("hostfile")
    if verb == "hp_tune":
        nproc = _ranks_of_a_trial() if not (nproc or hostfile or Launch().is_rank) else nproc
    exported = [name for name in os.environ if name.startswith("APP_")] if hostfile else None
    launch = Launch(nproc, hostfile, export=exported)
    if launch.starts_ranks:
        from megalm.runtime.world import World

        _open(options, World(alone=True)).check(launch.ranks)
        own = [f"--{name}={options[name]}" for name in VERBS[verb][1] if options[name] is not None]
        own += [f"--include_package={name}" for name in options.get("include_package", ())]
        own += ["--debug_mode"] * ("debug_mode" in options)
        return launch.start(
            ["experiment", verb, f"--configs={options['configs']}", *own], _HANG_SECONDS, started
        )

    def work(world: "World", set_hang_timeout: Callable[[float], None]) -> int:
        from megalm.runtime.hardware import keep_freed_memory

        if world.size > 1:
            set_hang_timeout(_HANG_SECONDS)
        if world.device.type == "cpu":
            keep_freed_memory()
        results = getattr(_open(options, world), verb)(**{name: options[name] for name in VERBS[verb][1]})
        if results is not None and world.rank == 0:
            plain = {
                k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in results.items()
            }
            print(json.dumps(plain), flush=True)
        return EXIT_FINISHED

    return launch.join(work)
