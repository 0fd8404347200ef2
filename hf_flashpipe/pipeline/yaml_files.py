"""YAML as people write it."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_YAML_BYTES, MAX_YAML_VALUES
from hf_flashpipe.paths import with_home

# Sections that switch something on. Left empty they mean its defaults, and only `null` means none.
SWITCHES = ("lora",)


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases of aliases can make a few lines stand for billions of values."""
        pending, count = [node], 0
        while pending:
            if isinstance(inner := pending.pop().value, list):
                pending += [part for item in inner for part in (item if isinstance(item, tuple) else [item])]
            if (count := count + 1) + len(pending) > MAX_YAML_VALUES:
                raise yaml.YAMLError(
                    f"with its aliases written out, it passes the limit of {MAX_YAML_VALUES:,} values."
                )
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would silently keep the last of two equal keys."""
        seen = set()
        for index, (key, value) in enumerate(node.value):
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"found the key {key.value} twice", problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value in SWITCHES and isinstance(value, yaml.ScalarNode) and not value.value:
                    node.value[index] = key, yaml.MappingNode("tag:yaml.org,2002:map", [])
        return super().construct_mapping(node, deep)


# PyYAML would read a learning rate of 1e-4 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(text: str | bytes, source: str) -> Any:
    if len(text) > MAX_YAML_BYTES:
        raise FlashPipeError(f"{source:.200} is above the limit of {MAX_YAML_BYTES:,} bytes for YAML. Is it a recipe?")
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise FlashPipeError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error


def read_mapping(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with Path(with_home(path)).open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise FlashPipeError(f"Can't read {path}: {error.strerror}. Give the path of a YAML file.") from error
    return as_mapping(parse_yaml(content, os.fspath(path)), os.fspath(path))


def as_mapping(value: object, name: str) -> dict[str, Any]:
    """An empty section is an empty mapping."""
    if value is not None and not isinstance(value, dict):
        raise FlashPipeError(f"{name} must hold `key: value` pairs, not {value!r:.60}.")
    return dict(value or {})
