"""The kinds of value that config keys take. YAML scalars arrive as text, and the key's type reads them."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    WrapValidator,
)

_SCIENTIFIC = re.compile(r"\d+(\.\d*)?[eE]\+?\d{1,2}")
_DURATION = re.compile(r"(?:([\d.]+)d)?(?:([\d.]+)h)?(?:([\d.]+)m)?(?:([\d.]+)s)?")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True, use_attribute_docstrings=True)

    def changed(self, *keys: str) -> list[str]:
        """Those of `keys`, or of all keys, that are not at their default."""
        fields = type(self).model_fields
        defaults = {key: fields[key].get_default(call_default_factory=True) for key in keys or fields}
        return [key for key, default in defaults.items() if getattr(self, key) != default]


def why_refused(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors, worded to follow "KEY is VALUE, but"."""
    if error["type"] == "model_type":
        return "it must be a set of keys with their values"
    if error["type"] == "extra_forbidden":
        return "there is no such setting"
    reason = error["msg"].removeprefix("Value error, ").split(", unable to parse")[0]
    return reason.replace("Input should", "it must", 1)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return Decimal(value) if isinstance(value, str) and _SCIENTIFIC.fullmatch(value) else value


def _seconds(value: Any) -> Any:
    if not isinstance(value, str) or not re.search("[dhms:]", value):
        return _number(value)
    match = _DURATION.fullmatch(value.replace(" ", "")) or _CLOCK.fullmatch(value)
    if not match:
        raise ValueError("it must be a time such as 90s, 1h30m or 23:30:00")
    return sum(
        float(count or 0) * unit for count, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True)
    )


def listed(value: Any) -> Any:
    """One value stands for a list of one, and none for an empty list."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


Count = Annotated[int, BeforeValidator(_number), Field(ge=0, lt=2**63)]
Size = Annotated[int, BeforeValidator(_number), Field(gt=0, lt=2**63)]
Amount = Annotated[float, BeforeValidator(_number), Field(ge=0)]
Steps = Annotated[Amount, PlainSerializer(lambda count: int(count) if count % 1 == 0 else count)]
Positive = Annotated[float, BeforeValidator(_number), Field(gt=0)]
Rate = Annotated[float, BeforeValidator(_number), Field(ge=0, lt=1)]
Share = Annotated[float, BeforeValidator(_number), Field(ge=0, le=1)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Item = TypeVar("Item")
ListOf = Annotated[list[Item], BeforeValidator(listed)]
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]
# Registered parts by name, each with its options. A name, or a list of names, stands for parts with no options.
NamedParts = Annotated[
    dict[Text, Options],
    BeforeValidator(lambda value: value if isinstance(value, dict) else {str(n): {} for n in listed(value)}),
]


def or_else(wanted: str) -> Callable[[Any, Callable[[Any], Any]], Any]:
    """One message for a key that takes several types, where pydantic has one for each."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"it must be {wanted}") from None

    return check


Switch = Annotated[bool | Literal["auto"], WrapValidator(or_else("true, false or auto"))]
