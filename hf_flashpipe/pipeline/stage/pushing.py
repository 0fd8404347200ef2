"""`push_to_hub` on a cut model. All ranks save, and the first uploads."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils.hub import create_and_tag_model_card

from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.weights.uploading import Repository, files_in
from hf_flashpipe.pipeline.saving import SHARD_SIZE, Extras
from hf_flashpipe.pipeline.stage.saving import save_model
from hf_flashpipe.reports.model_card import CARD

_OF_THE_COMMIT = ("commit_description", "create_pr")
UPLOAD_OPTIONS = ("repo_id", "private", "token", "revision", "tags", "commit_message", *_OF_THE_COMMIT)


def push_model(model: nn.Module, repo_id: str, *, max_shard_size: int | str | None = None, **options: Any) -> Any:
    """All ranks may call it, or the first alone. The saved model is removed only once it is on the hub."""
    if unknown := options.keys() - set(UPLOAD_OPTIONS):
        raise FlashPipeError(f"A cut model's push_to_hub can't honour {', '.join(sorted(unknown))}. Leave that out.")
    folder = Path(tempfile.mkdtemp(prefix="flashpipe-upload-") if own_rank() == 0 else "")  # the first rank's counts
    commit = save_and_push(model, folder, max_shard_size or SHARD_SIZE, options | {"repo_id": repo_id})
    if own_rank() == 0:
        shutil.rmtree(folder)
    return commit


def save_and_push(
    model: nn.Module, folder: Path, max_shard_size: int | str, options: Mapping[str, Any], state: Any = None
) -> Any:
    """Whatever else lies in the folder stays here."""
    files: list[str] = []
    save_model(model, folder, Extras(lambda new: files.extend(files_in(new))), max_shard_size, "push_to_hub", state)
    if own_rank() > 0:
        return None
    name, token, tags = options.get("repo_id", folder.absolute().name), options.get("token"), options.get("tags") or []
    tags = [*(getattr(model, "model_tags", None) or ()), *([tags] if isinstance(tags, str) else tags)]
    try:
        repository = Repository.open(name, token, options.get("private"), options.get("revision"))
        if not (folder / CARD).exists():
            create_and_tag_model_card(repository.name, tags, token=token).save(folder / CARD)
            files.append(CARD)
    except (FlashPipeError, OSError) as error:
        raise FlashPipeError(f"The model is saved in {folder}. {error}") from error
    of_the_commit = {key: options[key] for key in _OF_THE_COMMIT if key in options}
    return repository.upload(folder, files, options.get("commit_message") or "Upload model", **of_the_commit)
