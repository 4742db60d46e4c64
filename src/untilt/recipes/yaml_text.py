"""YAML as recipes need it: nothing is run, nothing is reinterpreted, and nothing is silently overwritten."""

import re
from typing import Any, ClassVar

import yaml

from untilt.errors import InputError

MAX_CHARACTERS = 100_000
MAX_DEPTH = 20
MAX_VALUES = 20_000


class _Loader(yaml.SafeLoader):
    # Decimals stay text until the schema says what they are, or head 4.10 would become 4.1. So do `yes` and `no`.
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?(0|[1-9][0-9_]{0,17})",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def check_length(characters: int, name: str) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"{name} has more than {MAX_CHARACTERS:,} characters. Keep examples in a data file.")


def parse_yaml(text: str, name: str) -> Any:
    check_length(len(text), name)
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        _check_size(node, name)
        return node and loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{line}: {error.problem}.") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: {error}") from None
    except RecursionError:
        raise _too_deep(name) from None


def write_yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=100)


def _check_size(root: yaml.Node | None, name: str) -> None:
    """Counts what aliases expand to, before they are expanded."""
    pending, values = [(root, 0)], 1
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            children = (
                [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
            )
            pending += [(child, depth + 1) for child in children]
            values += len(children)
        if depth > MAX_DEPTH:
            raise _too_deep(name)
        if values > MAX_VALUES:
            raise InputError(f"{name} holds more than {MAX_VALUES:,} values.")


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested more than {MAX_DEPTH} levels deep.")
