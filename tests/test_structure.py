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
