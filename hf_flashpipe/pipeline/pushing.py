"""`push_to_hub` on a cut model. All ranks save, and the first uploads."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils.hub import create_and_tag_model_card

from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.saving import SHARD_SIZE, save_model
from hf_flashpipe.weights.uploading import Repository, files_in

UPLOAD_OPTIONS = (
    "repo_id",
    "commit_message",
    "commit_description",
    "private",
    "token",
    "revision",
    "create_pr",
    "tags",
)
_OF_A_MODEL = re.compile(
    r"README\.md|(?!checkpoint-)(.*config\.json|.*model.*\.safetensors.*|.*base_quantization\.json|(modeling|configuration)_.*\.py)"
)


def push_model(model: nn.Module, repo_id: str, *, max_shard_size: int | str | None = None, **options: Any) -> Any:
    """All ranks may call it, or the first alone. The saved model is removed only once it is on the hub."""
    if unknown := options.keys() - set(UPLOAD_OPTIONS):
        raise FlashPipeError(f"A cut model's push_to_hub can't honour {', '.join(sorted(unknown))}. Leave that out.")
    folder = Path(tempfile.mkdtemp(prefix="flashpipe-upload-") if own_rank() == 0 else "")  # the first rank's counts
    save_model(model, folder, max_shard_size=max_shard_size or SHARD_SIZE, method="push_to_hub")
    if own_rank() > 0:
        return None
    commit = upload_saved(model, folder, repo_id, **options)
    shutil.rmtree(folder)
    return commit


def upload_saved(
    model: nn.Module,
    folder: Path,
    repo_id: str,
    commit_message: str | None = None,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    tags: str | list[str] | None = None,
    **options: Any,
) -> Any:
    """Of the folder's other files, only a card goes along."""
    tags = [*(getattr(model, "model_tags", None) or ()), *([tags] if isinstance(tags, str) else tags or ())]
    try:
        repository = Repository.open(repo_id, token, private, revision)
        if not (folder / "README.md").exists():
            create_and_tag_model_card(repository.name, tags, token=token).save(folder / "README.md")  # type: ignore[arg-type]
    except (FlashPipeError, OSError) as error:
        raise FlashPipeError(f"The model is saved in {folder}. {error}") from error
    files = [name for name in files_in(folder) if _OF_A_MODEL.fullmatch(name)]
    return repository.upload(folder, files, commit_message or "Upload model", **options)
