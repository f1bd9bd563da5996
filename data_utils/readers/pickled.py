"""The token arrays inside a .npy file of objects, which NumPy stores as a pickle.

The pickle is never loaded. Its instructions are listed by `pickletools`, and the few that describe arrays
are followed here as data: nothing is imported and nothing is called.
"""

import pickletools
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

_NUMPY_NAMES = ("_reconstruct", "ndarray", "dtype", "scalar")
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass
class _PickledObject:
    """A NumPy object as the pickle describes it."""

    arguments: Any
    state: Any = None


def pickled_arrays(stream: IO[bytes]) -> list[np.ndarray]:
    """Return the items of a pickled array. A damaged pickle can raise errors of many kinds."""
    outer = _parse(stream)
    _, shape, _, _, items = outer.state
    if len(shape) == 2:  # NumPy makes a matrix of rows that happen to be equally long.
        return list(np.reshape(_array(items), shape))
    return [_array(item) for item in items]


def _array(value: Any) -> np.ndarray:
    if isinstance(value, _PickledObject) and value.state:
        _, shape, dtype, _, value = value.state
        if isinstance(value, bytes):
            return np.frombuffer(value, _dtype(dtype)).reshape(shape)
    if not isinstance(value, list | tuple):
        raise ValueError("an item is not an array")
    return np.array([item if type(item) is int else _scalar(item) for item in value], np.int64)


def _scalar(value: Any) -> int:
    if not isinstance(value, _PickledObject) or value.state:
        raise ValueError("an item is not a flat array of integers")
    dtype, data = value.arguments
    return int(np.frombuffer(data, _dtype(dtype))[0])


def _dtype(pickled: _PickledObject) -> np.dtype:
    code = pickled.arguments[0]
    if not isinstance(code, str) or len(code) != 2:
        raise ValueError("an item is not an array of numbers")
    return np.dtype(code).newbyteorder(pickled.state[1])


def _parse(stream: IO[bytes]) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(start: int) -> list[Any]:
        taken = stack[start:]
        del stack[start:]
        return taken

    argument: Any
    for opcode, argument, _ in pickletools.genops(stream):
        name = opcode.name
        if name in _LITERALS:
            stack.append(argument)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(len(stack))
        elif name in ("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append(tuple(take(marks.pop() if name == "TUPLE" else -int(name[-1]))))
        elif name == "EMPTY_LIST":
            stack.append([])
        elif name in ("APPEND", "APPENDS"):
            items = take(marks.pop() if name == "APPENDS" else -1)
            stack[-1].extend(items)
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            module, wanted = argument.split(" ") if name == "GLOBAL" else take(-2)
            if module.partition(".")[0] != "numpy" or wanted not in _NUMPY_NAMES:
                raise ValueError(f"it asks for {module}.{wanted}, and pickled code is never run")
            stack.append(wanted)
        elif name == "REDUCE":
            stack.append(_PickledObject(take(-2)[1]))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it holds more than arrays (pickle instruction {name})")
    return stack.pop()
