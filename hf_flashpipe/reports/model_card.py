"""The model card of a finished run."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.reports.plan_table import format_plan

_PACKAGES = ("hf_flashpipe", "torch", "transformers", "accelerate")


def write_model_card(
    folder: Path, *, base_model: str, settings: Mapping[str, object], plan: Plan, log: Sequence[Mapping[str, Any]]
) -> None:
    """`log` is the Trainer's history. Cards get published, so a local model is named without its path."""
    is_local = Path(base_model).is_dir()
    name = Path(base_model).resolve().name if is_local else base_model
    metadata = ModelCardData(
        base_model=None if is_local else name,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["flashpipe"],
    )
    losses = [
        (f"{label}, step {entry['step']}", f"{entry[key]:.4f}")
        for key, label in (("loss", "training"), ("eval_loss", "held out"))
        for entry in _first_and_last([entry for entry in log if key in entry])
    ]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {name}, fine-tuned",
        "Trained with hf_flashpipe.",
        "## Settings",
        _table(("setting", "value"), list(settings.items())),
        "## Plan",
        format_plan(plan),
        "## Loss",
        _table(("data", "loss"), losses),
        "## Versions",
        ", ".join(f"{package} {version(package)}" for package in _PACKAGES),
    ]
    ModelCard("\n\n".join(sections) + "\n").save(folder / "README.md")


def _first_and_last(entries: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return entries[:1] + entries[1:][-1:]


def _table(header: tuple[str, str], rows: Sequence[tuple[str, object]]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [header, ("---", "---"), *rows])
