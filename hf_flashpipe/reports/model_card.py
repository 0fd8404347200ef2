"""The model card of a run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.reports.loss_curve import Curve, draw_losses
from hf_flashpipe.reports.plan_table import format_plan
from hf_flashpipe.reports.tables import format_table

_PACKAGES = ("hf_flashpipe", "torch", "transformers", "accelerate", "datasets")
_LOSS_ROWS = 12
CARD, PICTURE = "README.md", "loss.svg"
_FOLDER = '"path/to/this/folder"'


@dataclass(frozen=True)
class Run:
    """What a card tells. Cards get published, so nothing here should hold a local path or a secret."""

    base_model: str
    is_on_hub: bool
    kind: str  # "full", "adapter" or "merged"
    data: Sequence[str]  # a sentence each, in Markdown
    settings: Mapping[str, object]
    plan: Plan
    recipe: Mapping[str, Any]
    command: str  # that runs the recipe, saved as recipe.yaml
    hub_datasets: Sequence[str] = ()
    log: Sequence[Mapping[str, Any]] = field(default_factory=list)  # the Trainer's history
    notice: str | None = None  # stands above all else
    changes: Sequence[str] = ()  # made when it was resumed, a sentence each
    quantization: Mapping[str, Any] = field(default_factory=dict)  # the base model's `BitsAndBytesConfig`
    has_4_bit_experts: bool = False
    takes_pictures: bool = False
    loader: str = "AutoModelForCausalLM"  # of the base model
    vocabulary: int | None = None  # if tokens were added beyond the base model's rows
    objective: str = "sft"
    answers: Sequence[tuple[str, int, str]] = ()  # each a prompt, a step, and the model's text


def write_model_card(folder: Path, run: Run) -> None:
    is_lora = run.kind != "full"
    metadata = ModelCardData(
        base_model=run.base_model if run.is_on_hub else None,
        base_model_relation=("adapter" if run.kind == "adapter" else "finetune") if run.is_on_hub else None,
        datasets=list(run.hub_datasets) or None,
        library_name="peft" if run.kind == "adapter" else "transformers",
        pipeline_tag="image-text-to-text" if run.takes_pictures else "text-generation",
        tags=["flashpipe", run.objective, *["lora"] * is_lora],
    )
    recipe = yaml.safe_dump(dict(run.recipe), sort_keys=False, allow_unicode=True)
    method = "Supervised fine-tuning" if run.objective == "sft" else f"Preference tuning by {run.objective.upper()}"
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {as_text(run.base_model)}, fine-tuned{' with LoRA' * is_lora}",
        *([f"> {run.notice}"] if run.notice else []),
        f"{method} in pipeline stages, with hf_flashpipe. The terms of the base model and the data apply.",
        f"{(fence := _ticks_around(code := _loading_code(run), 3))}python\n{code}\n{fence}",
        "## Data",
        "\n".join(f"- {sentence}" for sentence in run.data),
        "## Settings",
        format_table(("setting", "value"), run.settings.items()),
        *_changes_section(run.changes),
        "## Plan",
        "Its times and memory are predictions.",
        format_plan(run.plan),
        *_loss_section(folder, run.log),
        *_answers_section(run.answers),
        "## Versions",
        ", ".join(
            f"{package} {version(package)}"
            for package in (*_PACKAGES, *["peft"] * is_lora, *["bitsandbytes"] * bool(run.quantization))
        ),
        "## To repeat it",
        "Save this as `recipe.yaml`. Absolute paths are cut to their last part, so put those files beside it, and "
        "any other that the command names.",
        f"{(fence := _ticks_around(recipe, 3))}yaml\n{recipe}{fence}",
        f"```sh\n{run.command}\n```",
    ]
    ModelCard("\n\n".join(sections) + "\n").save(folder / CARD)


def as_text(text: str) -> str:
    """Markdown that shows a user's text as it is."""
    return re.sub(r"[\\`*<>\[\]&~$]|(?<![^\W_])_", r"\\\g<0>", " ".join(text.splitlines()))


def as_code(text: str) -> str:
    ticks, gap = _ticks_around(text, 1), " " * ("`" in text)
    return f"{ticks}{gap}{' '.join(text.splitlines())}{gap}{ticks}"


def _ticks_around(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _loading_code(run: Run) -> str:
    """For a vision model, PEFT's auto class loads the text model alone, under names that the adapter lacks."""
    options = ", trust_remote_code=True" * bool(run.recipe.get("trust_remote_code"))
    if run.kind != "adapter":
        return whole_model_code(run.loader, options)
    if run.has_4_bit_experts:
        why = "# transformers would leave the experts unquantized, and so not as this adapter met them. First run:"
        loads = whole_model_code(run.loader, options).replace(_FOLDER, '"merged"')
        return f"{why}\n#     flashpipe merge {_FOLDER} merged\n{loads}"
    imports, lines = list[str](), list[str]()
    if run.quantization:
        fields = "".join(f"    {name}={value!r},\n" for name, value in run.quantization.items())
        imports, lines = ["BitsAndBytesConfig"], [f"quantization = BitsAndBytesConfig(\n{fields})"]
        options = f", quantization_config=quantization{options}"
    if run.loader == "AutoModelForCausalLM":
        of_peft = "AutoPeftModelForCausalLM"
        lines.append(f"model = {of_peft}.from_pretrained({_FOLDER}{options})")
    else:
        of_peft, imports = "PeftConfig, PeftModel", [run.loader, *imports]
        lines += [
            f"folder = {_FOLDER}",
            f"base = {run.loader}.from_pretrained(PeftConfig.from_pretrained(folder).base_model_name_or_path{options})",
            *([f"base.resize_token_embeddings({run.vocabulary})"] if run.vocabulary else []),
            "model = PeftModel.from_pretrained(base, folder)",
        ]
    of_transformers = [f"from transformers import {', '.join(imports)}"] if imports else []
    return "\n".join([f"from peft import {of_peft}", *of_transformers, "", *lines])


def whole_model_code(loader: str, options: str) -> str:
    return f"from transformers import {loader}\n\nmodel = {loader}.from_pretrained({_FOLDER}{options})"


def _changes_section(changes: Sequence[str]) -> list[str]:
    listed = "\n".join(f"- {as_text(change)}" for change in changes)
    intro = "The run was resumed with other settings. The table and the recipe give the last ones."
    return [intro, listed] if changes else []


def _answers_section(answers: Sequence[tuple[str, int, str]]) -> list[str]:
    lines = []
    for prompt in dict.fromkeys(prompt for prompt, _, _ in answers):
        lines.append(f"- {as_code(repr(prompt))}")
        lines += [f"  - step {step}: {as_code(repr(text))}" for asked, step, text in answers if asked == prompt]
    return ["## Answers", "By greedy decoding.", "\n".join(lines)] if lines else []


def _loss_section(folder: Path, log: Sequence[Mapping[str, Any]]) -> list[str]:
    curves: dict[str, Curve] = {
        name: [(entry["step"], entry[key]) for entry in log if key in entry]
        for name, key in (("training", "loss"), ("held-out", "eval_loss"))
    }
    if (picture := draw_losses(curves)) is None:
        return []
    (folder / PICTURE).write_text(picture, "utf-8")
    losses = {name: dict(curve) for name, curve in curves.items() if curve}
    steps = sorted({step for curve in losses.values() for step in _spread(list(curve))})
    rows = [(step, *(f"{curve[step]:.4f}" if step in curve else "" for curve in losses.values())) for step in steps]
    return ["## Loss", f"![The loss by step]({PICTURE})", format_table(("step", *losses), rows)]


def _spread(steps: list[int]) -> list[int]:
    """The first, the last, and a few evenly between."""
    return [steps[round(row * (len(steps) - 1) / (_LOSS_ROWS - 1))] for row in range(_LOSS_ROWS)]
