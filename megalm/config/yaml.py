"""YAML as plain lists, mappings and text, with the line of each key.

Scalars stay text, and the schema reads them. YAML's own guesses would make `1e-3` a word, `no` false
and a folder named `1.10` the number 1.1.
"""

from typing import Any

import yaml

from megalm.runtime.errors import UserError

KeyPath = tuple[str | int, ...]

_NULLS = ("", "~", "null", "Null", "NULL")
_MAX_DEPTH = 20
_MAX_VALUES = 1_000_000  # Aliases can make a few lines stand for billions of values.


class YamlDocument:
    """A parsed YAML file. `value` is its content, and `lines` maps each key and list item to its line number."""

    def __init__(self, text: str, name: str) -> None:
        self._name = name
        self.lines: dict[KeyPath, int] = {}
        try:
            node = yaml.compose(text, Loader=yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
            raise UserError(f"{name}{where} is not valid YAML: {error.problem}.{hint}") from None
        except yaml.YAMLError as error:
            raise UserError(f"{name} is not valid YAML: {str(error).splitlines()[0]}.") from None
        except RecursionError:
            raise self._too_large() from None
        self.value = None if node is None else self._plain(node, ())

    def _plain(self, node: yaml.Node, path: KeyPath) -> Any:
        if len(path) > _MAX_DEPTH or len(self.lines) > _MAX_VALUES:
            raise self._too_large()
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            self.lines.update({(*path, i): item.start_mark.line + 1 for i, item in enumerate(node.value)})
            return [self._plain(item, (*path, i)) for i, item in enumerate(node.value)]
        mapping = {}
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise UserError(f"{self._name}, line {line}: a key must be a plain name.")
            if key in mapping:
                first = self.lines[(*path, key)]
                raise UserError(f"{self._name}, line {line}: {key} is set on line {first} too. Keep one.")
            self.lines[(*path, key)] = line
            mapping[key] = self._plain(value_node, (*path, key))
        return mapping

    def _too_large(self) -> UserError:
        return UserError(
            f"{self._name} nests deeper than {_MAX_DEPTH} levels or holds over {_MAX_VALUES:,} values."
        )
