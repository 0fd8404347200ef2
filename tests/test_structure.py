"""The names that were released, and the rules of the layout that import-linter can't see."""

import ast
import pkgutil
from pathlib import Path

import pytest

import hf_flashpipe
from hf_flashpipe.schedules.catalogue import SCHEDULES

PACKAGE = Path(hf_flashpipe.__file__).parent
RELEASED = {
    "": "flash_attention FlashPipeError FlashPipePlugin FlashPipeAccelerator FlashPipeTrainer FlashPipeSFTTrainer "
    "FlashPipeDPOTrainer",
    ".run": "main",
    ".planner.profile": "Workload",
}


@pytest.mark.parametrize(
    "name", [f"hf_flashpipe{module}:{name}" for module, names in RELEASED.items() for name in names.split()]
)
def test_a_released_name_still_imports(name):
    assert pkgutil.resolve_name(name).__name__ == name.partition(":")[2]


def test_no_package_has_more_than_about_15_modules_side_by_side():
    packages = [path.parent for path in PACKAGE.rglob("__init__.py")]
    assert sum(package.parent == PACKAGE for package in packages) <= 14
    assert not [package for package in packages if len(list(package.glob("[!_]*.py"))) > 16]


def test_only_patches_assigns_to_what_a_dependency_defines():
    found = []
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("patches/*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        imported = {
            alias.asname or alias.name.partition(".")[0]
            for node in nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
            if (getattr(node, "module", None) or alias.name).partition(".")[0]
            in ("accelerate", "peft", "torch", "transformers", "trl")
        }
        targets = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
        found += [
            f"{path.name}: {ast.unparse(node)}" for node in targets if ast.unparse(node).partition(".")[0] in imported
        ]
    assert not found


def test_nothing_outside_schedules_tests_a_schedule_s_name():
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "schedules"
        for test in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(test, ast.Compare | ast.MatchValue)
        for node in ast.walk(test)
        if isinstance(node, ast.Constant) and node.value in SCHEDULES
    ]
    assert not found
