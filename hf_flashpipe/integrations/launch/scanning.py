"""Finds the lines of a script that would fail only after its training."""

import ast
from collections.abc import Iterator

from hf_flashpipe.errors import FlashPipeError

_WRITERS = ("save", "save_file")


def refuse_by_line(source: bytes, path: str) -> None:
    for node, problem in _problems(ast.parse(source, path)):
        raise FlashPipeError(f"{path}, line {node.lineno}, {problem}")


def _problems(node: ast.AST) -> Iterator[tuple[ast.expr | ast.stmt, str]]:
    if isinstance(node, ast.ImportFrom) and any(alias.name.startswith("FlashPipe") for alias in node.names):
        yield node, "imports flashpipe's own classes, which take a batch per pipeline. Start it with accelerate launch."
    if isinstance(node, ast.Call) and _name(node) in _WRITERS and any(map(_is_a_model_s_state, ast.walk(node))):
        yield node, "saves the model's state dict, of which each process has only a part. Use save_pretrained."
    for child in ast.iter_child_nodes(node):
        yield from _problems(child)


def _is_a_model_s_state(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    return _name(node) == "get_state_dict" or (_name(node) == "state_dict" and "model" in _owner(node))


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _owner(call: ast.Call) -> str:
    return ast.unparse(call.func.value).lower() if isinstance(call.func, ast.Attribute) else ""
