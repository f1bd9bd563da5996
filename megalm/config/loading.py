"""From a YAML file and key=value overrides to a Config, or to one message that names the mistake."""

import copy
import json
import os
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml

from data_utils.errors import DataError
from data_utils.readers import read_text_file
from data_utils.storage import is_url, refuse_credentials
from megalm.config.changed_defaults import changed_defaults, with_earlier_defaults
from megalm.config.imports import import_parts
from megalm.config.parallel import spelled_out
from megalm.config.schema import LAYOUT_KEYS, Config
from megalm.config.segments import plan_segments
from megalm.config.validation import KEYS, SECTIONS, unknown_key, validate
from megalm.config.values import listed
from megalm.config.yaml import KeyPath, YamlDocument
from megalm.runtime.errors import UserError

WRITTEN_BY_A_RUN = "# The resolved config. Each job of this run writes it anew.\n"
_PART_KEYS = {"loss.terms", "run.callbacks", *(key for key in KEYS if key.endswith("options"))}

_LOCAL_FOLDERS = ("run.dir", "run.resume_from", "checkpoint.deploy", "data.cache_dir")


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).with_name("shipped").glob("*.yaml"))}


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Load a config from a YAML file, a run folder or a shipped config's name, with overrides such as
    "optim.lr=3e-4".
    """
    is_stored = False
    if not os.path.exists(path) or os.path.isdir(path):
        shipped, name = shipped_configs(), os.fspath(path)
        if name in shipped:
            path = shipped[name]
        elif (own := Path(path, "config.yaml")).is_file():
            path, overrides = own, [f"run.dir={json.dumps(name, ensure_ascii=False)}", *overrides]
            is_stored = True
        else:
            raise UserError(
                f"There is no config file {path}. Give a YAML file, a run folder, or a shipped config: "
                f"{', '.join(shipped)}."
            )
    text = read_text_file(Path(path))
    document = YamlDocument(text, str(path))
    values = {} if document.value is None else document.value
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold sections such as `model:` and `data:`, each with its keys.")
    if is_stored or text.startswith(WRITTEN_BY_A_RUN):
        values = _without_imports(values)
    config = _overridden(values, overrides, lambda key: _line_of(key, document, path))
    if text.startswith(WRITTEN_BY_A_RUN) and "run.dir" not in overridden_keys(overrides):
        _check_not_moved(Path(path), config.run.dir)
    return config


def _check_not_moved(path: Path, run_dir: str) -> None:
    """A moved run would start again in its old place, and a copy would write into the original."""
    in_a_run = path.name == "config.yaml" and (path.parent / "checkpoints").is_dir()
    if in_a_run and path.parent.resolve() != Path(run_dir).expanduser().resolve():
        raise UserError(
            f"{path} belongs to the run in {path.parent}, but its run.dir is {run_dir}. To go on where it lies, "
            f"give the folder {path.parent} in place of the file. For another run, add run.dir=FOLDER."
        )


def config_from_dict(values: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Build a Config from nested dictionaries, as a YAML file would give them, with optional overrides."""
    return _overridden(copy.deepcopy(dict(values)), overrides, lambda key: "")


def stored_config(values: Mapping[str, Any]) -> Config:
    """The config in a checkpoint's manifest, with the meaning that it had in the release that wrote it."""
    sections = {name: with_earlier_defaults(values.get(name, {}), kind) for name, kind in SECTIONS.items()}
    return validate(Config, _without_imports({**values, **sections}))


def _without_imports(values: dict[str, Any]) -> dict[str, Any]:
    """What a run has stored may come from anyone, so it never decides which code is run."""
    if isinstance(values.get("run"), dict):
        values["run"].pop("imports", None)
    if isinstance(values.get("evals"), dict):
        values["evals"].pop("include_path", None)
    return values


def keep_stored_defaults(config: Config, stored: Config) -> Config:
    """Give each key that `config` leaves out, and whose default has changed, the stored run's value."""
    for section, kind in SECTIONS.items():
        for key, _ in changed_defaults(kind):
            if key not in getattr(config, section).model_fields_set:
                config = config.replace(section, **{key: getattr(getattr(stored, section), key)})
    return config


def nested(flat: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """From keys such as a.b to objects."""
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *path, last = str(name).split(separator)
        node = tree
        for part in path:
            if not isinstance(node := node.setdefault(part, {}), dict):
                raise UserError(f"{name} lies inside a key that is given a value too.")
        node[last] = value
    return tree


def overridden_keys(overrides: Sequence[str]) -> set[str]:
    """The keys that overrides set, such as "optim.lr"."""
    return {".".join(map(str, key)) for override in overrides for key in _apply(override, {})}


def _line_of(key: KeyPath, document: YamlDocument, path: str | os.PathLike[str]) -> str:
    lines = [document.lines[key[:n]] for n in range(1, len(key) + 1) if key[:n] in document.lines]
    return f"{path}, line {lines[-1]}: " if lines else f"{path}: "


def _overridden(
    values: dict[str, Any], overrides: Sequence[str], written: Callable[[KeyPath], str]
) -> Config:
    # `parallel=auto` replaces the file's layout, so it comes before the overrides that fix a part of the new one.
    in_order = sorted(overrides, key=lambda override: override.replace(" ", "") != "parallel=auto")
    overridden = [key for override in in_order for key in _apply(override, values)]

    def origin(key: KeyPath) -> str:
        if any(key[: len(changed)] == changed or changed[: len(key)] == key for changed in overridden):
            return "Command line: "
        return written(key)

    _refuse_credentials(values)
    if isinstance(run := values.get("run"), dict):
        import_parts(source for source in listed(run.get("imports")) if isinstance(source, str) and source)
    config = validate(Config, values, origin)
    for key in config.run.allow_changes:
        if key not in KEYS and key not in SECTIONS:
            raise UserError(f"{origin(('run', 'allow_changes'))}in run.allow_changes, {unknown_key((key,))}")
    for key in _LOCAL_FOLDERS:
        if is_url(attrgetter(key)(config)):  # It would become a local folder called "s3:".
            raise UserError(
                f"{origin(tuple(key.split('.')))}{key} is a URL, and must be a folder on a disk. To keep a run in "
                "object storage and resume it from there, set checkpoint.remote."
            )
    if config.phases:
        plan_segments(config)  # It checks each phase's config.
    return config.with_checked_parts()


def _refuse_credentials(value: Any) -> None:
    """Check every URL first, since any later message might quote it."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_credentials(item)
    elif isinstance(value, str) and is_url(value):
        try:
            refuse_credentials(value)
        except DataError as error:
            raise UserError(f"{error}.") from None


def config_values(config: Config, *, stated_only: bool = False) -> dict[str, Any]:
    """What `dump_config` writes, as JSON data."""
    values = config.model_dump(mode="json", exclude_unset=stated_only)
    if config.parallel.auto:  # Writing a default down would fix it.
        for section, keys in LAYOUT_KEYS.items():
            for key in set(keys) - getattr(config, section).model_fields_set:
                values.get(section, {}).pop(key, None)
    return {name: keys for name, keys in values.items() if keys}


def dump_config(config: Config, *, stated_only: bool = False) -> str:
    """YAML that `load_config` reads back to an equal config. `stated_only` leaves out the keys that are not set."""
    return yaml.safe_dump(config_values(config, stated_only=stated_only), sort_keys=False, allow_unicode=True)


def as_override(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"


def _apply(override: str, values: dict[str, Any]) -> list[KeyPath]:
    """Put an override into `values`, and return the keys that it set."""
    name, equals, text = override.partition("=")
    section, _, key = name.strip().partition(".")
    if not equals or not section:
        raise UserError(f"The argument {override!r} is no override. Write them as key=value: optim.lr=3e-4.")
    try:
        value = YamlDocument(text, f"The value of {name}").value
    except UserError:
        if text.lstrip().startswith(("[", "{", "'", '"')):
            raise
        value = text  # Such as *.txt or a lone comma, to which YAML gives a meaning of its own.
    if section == "phases":
        return _apply_to_phases(key, text, value, values)
    if (section, key, value) == ("parallel", "", "auto"):
        values["parallel"] = {"auto": True}
        values.pop("fsdp", None)
        return [("parallel", "auto")]
    values |= spelled_out(values)
    changes = {key: value} if key else value
    if not isinstance(changes, dict):
        if section in SECTIONS:
            or_auto = ", or write parallel=auto" if section == "parallel" else ""
            raise UserError(
                f"{section} is a section. Set one of its keys, as in {section}.KEY=VALUE{or_auto}."
            )
        raise UserError(f"Command line: {unknown_key((section,))}")
    if not isinstance(values.get(section), dict):
        values[section] = {}
    field, _, option = key.partition(".")
    if option and f"{section}.{field}" in _PART_KEYS:  # As in model.mlp_options.width=4.
        *path, last = key.split(".")
        parent = values[section]
        for step in path:
            if not isinstance(parent.get(step), dict):
                parent[step] = {str(name): {} for name in listed(parent.get(step))}
            parent = parent[step]
        parent[last] = value
        return [(section, field)]
    values[section].update(changes)
    return [(section, key) for key in changes]


def _apply_to_phases(key: str, text: str, value: Any, values: dict[str, Any]) -> list[KeyPath]:
    """An override such as phases.anneal.tokens=2e9 or phases.anneal.data.seq_len=8192, or one of the whole list."""
    name, _, rest = key.partition(".")
    if not key:
        values["phases"] = value
        return [("phases",)]
    phases = [phase for phase in listed(values.get("phases")) if isinstance(phase, dict)]
    if not values:  # Only the keys are asked for.
        return [("phases",)]
    names = [str(phase.get("name")) for phase in phases]
    if name not in names or not rest:
        known = f"The phases are {', '.join(names)}." if names else "The config has no phases."
        raise UserError(
            f"Command line: write phases.{key} as phases.NAME.KEY, such as phases.main.steps. {known}"
        )
    phase = phases[names.index(name)]
    if "." in rest or isinstance(value, dict) or (rest, value) == ("parallel", "auto"):
        _apply(f"{rest}={text}", phase)
    else:
        if rest in ("steps", "tokens") and value is not None:
            phase.update(steps=None, tokens=None)  # The new length replaces the old, in either unit.
        phase[rest] = value
    return [("phases", names.index(name))]
