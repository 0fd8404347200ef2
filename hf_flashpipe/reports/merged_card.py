"""The model card of an adapter that was merged afterwards."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from yaml import YAMLError

from hf_flashpipe.reports.model_card import CARD, as_code, as_text, whole_model_code

_FIRST_SECTION = "\n## Data\n"  # of a recipe's card, after the code that loads the adapter


@dataclass(frozen=True)
class Merge:
    base: str
    adapter: str
    loader: str
    quantization: str | None  # the type that the base was rounded to
    trust_remote_code: bool
    adapter_card: str


def write_merged_card(folder: Path, merge: Merge) -> None:
    """It keeps what a recipe's card told of the training. Cards get published, so a folder gives its name alone."""
    base, adapter = (Path(name).resolve().name if Path(name).exists() else name for name in (merge.base, merge.adapter))
    is_on_hub = not Path(merge.base).exists()
    earlier: Any = ModelCardData()
    with contextlib.suppress(ValueError, YAMLError):
        earlier = ModelCard(merge.adapter_card).data if merge.adapter_card.startswith("---") else earlier
    is_ours = "flashpipe" in (earlier.tags or ())
    metadata = ModelCardData(
        base_model=base if is_on_hub else None,
        base_model_relation="finetune" if is_on_hub else None,
        datasets=earlier.datasets,
        license=earlier.license,
        library_name="transformers",
        pipeline_tag=earlier.pipeline_tag,
        tags=earlier.tags if is_ours else ["flashpipe"],
    )
    rounded = f", after that was rounded to {merge.quantization} and back" * bool(merge.quantization)
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {as_text(base)}, with an adapter merged",
        f"`flashpipe merge` folded {as_code(adapter)} into {as_code(base)}{rounded}. The terms of both apply.",
        f"```python\n{whole_model_code(merge.loader, ', trust_remote_code=True' * merge.trust_remote_code)}\n```",
    ]
    _, heading, training = merge.adapter_card.partition(_FIRST_SECTION)
    if is_ours and heading:
        sections += ["The rest tells how the adapter was trained.", (heading + training).strip()]
    (folder / CARD).write_text("\n\n".join(sections) + "\n", "utf-8")
