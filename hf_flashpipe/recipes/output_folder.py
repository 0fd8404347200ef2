"""Guards what earlier runs left in an output folder."""

import re
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hf_flashpipe.checkpoints.atomic_folder import located, read_manifest
from hf_flashpipe.checkpoints.series import Series, remove
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.weights.inheritance import VOCABULARY_FILES
from hf_flashpipe.recipes.recipe import Recipe

MERGED_ADAPTER = "adapter"  # beside a merged model's files, from_pretrained would load an adapter in its place

_CARD = re.compile(r"README\.md")
_MODEL = re.compile(r"config\.json|(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?")
_ADAPTER = re.compile(r"adapter_(config\.json|model\.(safetensors|bin))")
_BESIDE = re.compile(r"chat_template\.jinja|loss\.svg|base_quantization\.json|prompt_format\.json")
_EARLIER_METRICS = re.compile(r"(eval_)?metrics\.earlier\.jsonl")
_CHECKPOINT = re.compile(r"checkpoint-\d+")


def refuse_to_overwrite(folder: Path, recipe: Recipe) -> None:
    """To resume from one of the folder's own checkpoints is to ask for that run's result to be replaced."""
    for start in (recipe.model, *([recipe.lora.adapter.name] if recipe.lora and recipe.lora.adapter else [])):
        if Path(start).is_dir() and folder.resolve() in (Path(start).resolve(), *_checkpoint_owner(start)):
            raise FlashPipeError(
                f"training.output_dir {folder} holds the model that the run starts from. Choose another."
            )
    found = [path.name for pattern in (_MODEL, _ADAPTER, _CHECKPOINT, _CARD) for path in _matching(folder, pattern)]
    if found and not recipe.overwrite and not _continues_run_in(folder, recipe):
        resume = ", or training.resume_from_checkpoint=true to go on from it" * bool(_matching(folder, _CHECKPOINT))
        raise FlashPipeError(
            f"training.output_dir {folder} already holds a result ({found[0]}). Choose another folder, or set "
            f"overwrite=true to replace it{resume}."
        )


def _continues_run_in(folder: Path, recipe: Recipe) -> bool:
    resume_from = recipe.training.get("resume_from_checkpoint")
    if isinstance(resume_from, str):
        return folder.resolve() in _checkpoint_owner(resume_from)
    return bool(resume_from and Series(folder).sequences())


def require_checkpoint(folder: Path, recipe: Recipe) -> None:
    """Before the long wait for the data and the weights."""
    resume_from = recipe.training.get("resume_from_checkpoint")
    if resume_from is True:
        Series(folder).latest()
    elif resume_from:
        read_manifest(located(Path(resume_from)))


class EarlierCheckpoints(TrainerCallback):
    """Those of another run would be taken for this one's. They go once this run has saved something of its own."""

    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self._series = Series(folder)
        self._sequences = {} if _continues_run_in(folder, recipe) else self._series.sequences()

    def on_save(self, *_: Any, **__: Any) -> None:
        self.remove()

    def remove(self) -> None:
        for checkpoint, _ in self._sequences.items() & self._series.sequences().items():  # unless it was replaced
            remove(checkpoint)


def leftovers(folder: Path, recipe: Recipe) -> list[Path]:
    """What leaves with an earlier result. Its other kind of weights, or its template, would be loaded with the new."""
    stale = _matching(folder, _MODEL if recipe.kind == "adapter" else _ADAPTER) + files_beside_weights(folder)
    stale += _matching(folder, _EARLIER_METRICS)
    return stale + ([] if recipe.kind == "merged" else _matching(folder / MERGED_ADAPTER, _ADAPTER))


def files_beside_weights(folder: Path) -> list[Path]:
    """Those that only some results have. With no result beside it, a vocabulary is the user's own."""
    has_result = _matching(folder, _MODEL) or _matching(folder, _ADAPTER)
    return _matching(folder, _BESIDE) + [folder / name for name in VOCABULARY_FILES if has_result]


def _checkpoint_owner(name: str) -> list[Path]:
    path = Path(name).resolve()
    return [path.parent] if _CHECKPOINT.fullmatch(path.name) else []


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.glob("*") if pattern.fullmatch(path.name))
