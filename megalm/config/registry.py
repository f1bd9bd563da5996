"""The registry of parts: the layers, families, loss terms, optimizers and callbacks that a config can name."""

import importlib
import inspect
import json
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, WrapValidator, create_model

from megalm.config.values import why_refused
from megalm.runtime.errors import UserError

Factory = TypeVar("Factory", bound=Callable[..., Any])

# The arguments that megalm passes to each kind of part. The part's further parameters are its config keys.
_ARGUMENTS = {
    "attention": ("config", "spec"),
    "mlp": ("config", "spec"),
    "norm": ("config",),
    "family": (),
    "loss": ("config",),
    "optimizer": ("params", "lr"),
    "callback": (),
}
# megalm's own parts register themselves when these packages are imported. They lie above this one.
_BUILT_IN = {"family": "megalm.families", "converter": "megalm.research", "loss": "megalm.research"}
NORM_NAMES = ("layer", "rms", "rms_zero_centered")
OPTIMIZER_NAMES = ("adamw", "sgd", "adafactor", "lion", "lamb", "adamw_8bit", "adamw_rms", "muon")
_RESERVED = {"norm": NORM_NAMES, "optimizer": OPTIMIZER_NAMES}


@dataclass(frozen=True)
class Part:
    """A registered class or function."""

    kind: str
    name: str
    factory: Callable[..., Any]

    @property
    def is_built_in(self) -> bool:
        return _is_megalms(self.factory)

    @cached_property
    def keys(self) -> type[BaseModel]:
        """The typed keys, from the factory's parameters. One with no annotation has the type of its default."""
        parameters = list(inspect.signature(self.factory, eval_str=True).parameters.values())
        fields: dict[str, Any] = {}
        for parameter in parameters[len(_ARGUMENTS[self.kind]) :]:
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            is_in_the_groups = self.kind == "optimizer" and parameter.name == "weight_decay"
            if is_variadic or is_in_the_groups:
                continue
            default = ... if parameter.default is parameter.empty else parameter.default
            annotation = parameter.annotation
            if annotation is parameter.empty:
                annotation = Any if default in (..., None) else _type_of(default)
            reader = (
                BeforeValidator(_with_numbers) if annotation is Any else WrapValidator(_as_text_or_numbers)
            )
            fields[parameter.name] = (Annotated[annotation, reader], default)
        return create_model(self.name, __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)

    def validate(self, options: Mapping[str, Any], key: str) -> BaseModel:
        """Check the values that the config gives under `key`, and fill in the defaults."""
        try:
            return self.keys.model_validate(options)
        except ValidationError as failure:
            error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
            name = ".".join([key, *map(str, error["loc"])])
            if error["type"] == "extra_forbidden":
                known = ", ".join(self.keys.model_fields) or "no keys"
                raise UserError(f"{name} is not a key. The {self.kind} {self.name} has {known}.") from None
            if error["type"] == "missing":
                raise UserError(f"{name} is missing, and has no default.") from None
            raise UserError(f"{name} is {error['input']!r:.80}, but {why_refused(error)}.") from None

    def bind(self, options: Mapping[str, Any], key: str) -> Callable[..., Any]:
        """The factory with its keys filled in, so that it takes only megalm's arguments."""
        return partial(self.factory, **dict(self.validate(options, key)))


_parts: dict[tuple[str, str], Part] = {}


def register(kind: str, name: str) -> Callable[[Factory], Factory]:
    """A class decorator that lets a config name your own part. See docs/extending.md.

    `kind` is "attention", "mlp", "norm", "family", "loss", "optimizer" or "callback". The constructor's parameters,
    after those that megalm passes, become the part's typed config keys.
    """

    def decorate(factory: Factory) -> Factory:
        part = Part(kind, name, factory)
        if not part.is_built_in:
            _check_new(part)
        _parts[kind, name] = part
        return factory

    return decorate


def _check_new(part: Part) -> None:
    kind, name = part.kind, part.name
    if kind not in _ARGUMENTS:
        raise UserError(f"megalm.register has no kind {kind!r}. Choose one of {', '.join(_ARGUMENTS)}.")
    if not (isinstance(name, str) and name.replace("-", "_").isidentifier()):
        raise UserError(f"A part's name is made of letters, digits, _ and -, and this {kind}'s is {name!r}.")
    other = registered(kind).get(name)
    if name in _RESERVED.get(kind, ()) or (other and other.is_built_in):
        raise UserError(f"megalm has its own {kind} called {name}. Register yours under another name.")
    if other and other.factory.__module__ != part.factory.__module__:  # A notebook may run its cell again.
        raise UserError(
            f"{other.factory.__module__} and {part.factory.__module__} both register the {kind} {name}. Rename one."
        )
    try:
        inspect.signature(part.factory).bind_partial(*_ARGUMENTS[kind])
    except TypeError:
        raise UserError(
            f"The constructor of the {kind} {name} must take ({', '.join(_ARGUMENTS[kind])}), and then its own keys."
        ) from None


def registered(kind: str) -> dict[str, Part]:
    """The parts of one kind by name, in the order of their registration."""
    if kind in _BUILT_IN:
        importlib.import_module(_BUILT_IN[kind])
    return {name: part for (own_kind, name), part in _parts.items() if own_kind == kind}


def users_parts() -> list[Part]:
    return [part for part in _parts.values() if not part.is_built_in]


def find_part(kind: str, name: str, key: str) -> Part:
    """The part that the config's `key` names. It imports no code of a user's."""
    # megalm's own loss terms are turned on by their keys in the loss section, and never by name.
    parts = registered(kind) if kind == "family" else {p.name: p for p in users_parts() if p.kind == kind}
    if name not in parts:
        known = ", ".join([*_RESERVED.get(kind, ()), *parts])
        raise UserError(
            f"{key} names the {kind} {name!r:.80}, which is not registered. "
            + (f"Choose one of {known}, or load" if known else "Load")
            + " the file that registers it, with --import FILE or run.imports."
        )
    return parts[name]


@contextmanager
def explaining_errors(factory: Any, problem: str) -> Iterator[None]:
    """Turn an exception in a user's class or function into one message that names its file and line."""
    factory = getattr(factory, "func", factory)
    try:
        yield
    except Exception as error:
        if _is_megalms(factory) or isinstance(error, UserError):
            raise
        path = getattr(inspect.getmodule(factory), "__file__", None)
        raise UserError(f"{factory.__name__} {problem}. {describe_error(error, path)}") from error


def describe_error(error: BaseException, path: str | None) -> str:
    """The error's type and message, after the last line of the file `path` that led to it."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    place = f"{path}, line {lines[-1]}: " if lines else ""
    return f"{place}{type(error).__name__}: {error}"


def _is_megalms(factory: Any) -> bool:
    return factory.__module__.startswith("megalm.")


def _with_numbers(value: Any) -> Any:
    """A config's scalars arrive as text. Turn those that spell a number, true or false into that."""
    if isinstance(value, list | tuple):
        return type(value)(map(_with_numbers, value))
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value.lower(), parse_constant=str)
            return parsed if isinstance(parsed, int | float) else value
    return value


def _as_text_or_numbers(value: Any, validate: Callable[[Any], Any]) -> Any:
    """pydantic reads most types from text, but not a number in a Literal."""
    try:
        return validate(value)
    except ValidationError:
        with suppress(ValidationError):
            return validate(_with_numbers(value))
        raise


def _type_of(default: Any) -> Any:
    if isinstance(default, tuple):
        return tuple.__class_getitem__(tuple(map(_type_of, default)))
    return int | float if type(default) is int else type(default)  # `dampening=0` takes 0.5 too.
