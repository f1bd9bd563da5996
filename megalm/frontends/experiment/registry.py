"""Classes that a config names by `type`, and how its other keys fill their constructors."""

import collections.abc
import difflib
import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

from megalm.config import why_refused
from megalm.runtime.errors import UserError

Key = tuple[str | int, ...]

_T = TypeVar("_T")
_Class = TypeVar("_Class", bound=type)


class ConfigError(UserError):
    """A mistake at `key`. `reason` goes on from the key's name, as in "is missing"."""

    def __init__(self, key: Key, reason: str) -> None:
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")
        super().__init__(f"{name or 'The config'} {reason}{'.' * (reason[-1] not in '.?')}")
        self.key, self.reason = key, reason


@contextmanager
def under(*key: str | int) -> Iterator[None]:
    """The keys of the errors inside lie under `key`."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError((*key, *error.key), error.reason) from None


def unknown_key(name: Any, known: Collection[str]) -> ConfigError:
    near = difflib.get_close_matches(str(name), known, n=1, cutoff=0.7)
    hint = f"Did you mean {near[0]}?" if near else f"There are: {', '.join(sorted(known)) or 'none'}"
    return ConfigError((name,), f"is not a supported key. {hint}")


def _type_of_values(kind: Any) -> Any:
    """Of a list or a dict, which may be optional."""
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return next(filter(None, map(_type_of_values, typing.get_args(kind))), None)
    return typing.get_args(kind)[-1] if typing.get_origin(kind) in (list, dict) else None


def validated(kind: Any, value: Any) -> Any:
    """`value` as a `kind` that pydantic knows."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except PydanticSchemaGenerationError:
        return value
    except ValidationError as failure:
        error = min(failure.errors(), key=lambda own: own["type"] != "extra_forbidden")
    key: list[str | int] = []
    section, written = kind, value
    for part in error["loc"]:  # Without the names of a union's members.
        if isinstance(written, Mapping | list) and (
            isinstance(part, int) or part in written or error["type"] == "missing"
        ):
            fields = getattr(section, "model_fields", {})
            if error["type"] == "extra_forbidden" and part not in fields:
                with under(*key):
                    raise unknown_key(part, fields)
            key.append(part)
            section = fields[part].annotation if part in fields else _type_of_values(section)
            written = written.get(part) if isinstance(written, Mapping) else written[int(part)]
    if error["type"] == "missing":
        raise ConfigError(tuple(key), "is missing")
    raise ConfigError(tuple(key), f"is {error['input']!r:.80}, but {why_refused(error)}")


class Registrable:
    """Each direct subclass has a registry of its own."""

    default_implementation: ClassVar[str | None] = None
    _registry: ClassVar[dict[str, type]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if Registrable in cls.__bases__:
            cls._registry = {}

    @classmethod
    def register(cls, name: str, *, exist_ok: bool = False) -> Callable[[_Class], _Class]:
        """Return a class decorator that lets a config choose the class by `type: name`."""

        def add(kind: _Class) -> _Class:
            if not issubclass(kind, cls):
                raise UserError(
                    f"{kind.__name__} must be a subclass of {cls.__name__} to be registered as {name}."
                )
            if cls._registry.setdefault(name, kind) is not kind and not exist_ok:
                raise UserError(
                    f"{name} is the name of {cls._registry[name].__name__} already. Pass exist_ok=True."
                )
            cls._registry[name] = kind
            return kind

        return add

    @classmethod
    def by_name(cls, name: str) -> type[Self]:
        """Return the class that is registered as `name`, or raise a ConfigError that lists the known names."""
        if not isinstance(name, str) or name not in cls._registry:
            raise ConfigError(
                ("type",),
                f"is {name!r}, and there are only {', '.join(sorted(cls._registry))}. Your own class needs "
                "--include_package",
            )
        return cls._registry[name]

    @classmethod
    def from_params(cls, params: Mapping[str, Any] | str, **extras: Any) -> Self:
        """A name stands for `{type: name}`. Each of `extras` goes to any constructor that takes it."""
        return Lazy(cls, params).construct(**extras)


def _parameters(kind: type) -> dict[str, tuple[Any, Any]]:
    """The annotation and default of each, with those that `**kwargs` hands to a base class."""
    found: dict[str, tuple[Any, Any]] = {}
    for constructor in (vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)):
        hints = typing.get_type_hints(constructor, include_extras=True)
        parameters = inspect.signature(constructor).parameters
        for name, own in list(parameters.items())[1:]:
            if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL):
                found.setdefault(name, (hints.get(name, Any), own.default))
        if not any(own.kind is own.VAR_KEYWORD for own in parameters.values()):
            break
    return found


class Lazy(Generic[_T]):
    """An object whose keys have been checked, and which is built later."""

    def __init__(self, base: type[_T], params: Mapping[str, Any] | str) -> None:
        if not isinstance(params, Mapping | str):
            raise ConfigError((), f"is {params!r:.80}, but it must be an object with a type")
        self._values: dict[str, Any] = {"type": params} if isinstance(params, str) else dict(params)
        self.params, self.kind = dict(self._values), base
        if issubclass(base, Registrable):
            is_base = Registrable in base.__bases__
            name = self._values.pop("type", base.default_implementation if is_base else None)
            if name is not None:
                self.kind = base.by_name(name)
            elif is_base:
                raise ConfigError(("type",), f"is missing. There are: {', '.join(sorted(base._registry))}")
        self._parameters = _parameters(self.kind)
        for key in self._values:
            if key not in self._parameters:
                # The runtime supplies `needs` and `tokenizer`, so the message does not suggest them.
                raise unknown_key(key, self._parameters.keys() - {"needs", "tokenizer"})
        self._arguments(None)

    def _arguments(self, extras: Mapping[str, Any] | None) -> dict[str, Any]:
        arguments = {}
        for name, value in self._values.items():
            with under(name):
                arguments[name] = _filled(self._parameters[name][0], value, extras)
        return arguments

    def construct(self, **extras: Any) -> _T:
        """Build the object. Each of `extras` goes to any constructor that takes it, unless the config sets it."""
        arguments = {name: value for name, value in extras.items() if name in self._parameters}
        arguments |= self._arguments(extras)
        for name, (_, default) in self._parameters.items():
            if name not in arguments and default is inspect.Parameter.empty:
                raise ConfigError((name,), "is missing")
        return self.kind(**arguments)


class Entry(Lazy[_T]):
    """A Lazy at a known `key` of the config. The errors of checking and of building it name that key."""

    def __init__(self, base: type[_T], params: Mapping[str, Any] | str, *key: str | int) -> None:
        self._key = key
        with under(*key):
            super().__init__(base, params)

    def construct(self, **extras: Any) -> _T:
        with under(*self._key):
            return super().construct(**extras)


def _holds_objects(annotation: Any) -> bool:
    if typing.get_origin(annotation) is Lazy:
        return True
    if isinstance(annotation, type) and typing.get_origin(annotation) is None:
        return issubclass(annotation, Registrable)
    return any(map(_holds_objects, typing.get_args(annotation)))


def _filled(annotation: Any, value: Any, extras: Mapping[str, Any] | None) -> Any:
    """With no `extras`, it only checks."""
    if not _holds_objects(annotation):
        return validated(annotation, value)
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else _filled(next(filter(_holds_objects, members)), value, extras)
    if origin is Lazy:
        return Lazy(members[0], value)
    if origin is None:
        lazy = Lazy(annotation, value)
        return lazy if extras is None else lazy.construct(**extras)
    by_name = origin in (dict, collections.abc.Mapping)
    filled = {}
    for key, item in validated(dict, value).items() if by_name else enumerate(validated(list, value)):
        with under(key):
            filled[key] = _filled(members[by_name], item, extras)
    return filled if by_name else list(filled.values())
