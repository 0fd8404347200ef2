"""A Trainer's uploads to the hub. Only the first rank has them."""

import warnings
from collections.abc import Collection
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from transformers import TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy

from hf_flashpipe.distributed.ranks import failing_together, own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.weights.uploading import Repository, files_in


def open_repository(args: TrainingArguments, token: str | None = None, private: bool | None = None) -> Repository:
    name = args.hub_model_id or Path(args.output_dir or ".").absolute().name
    private = args.hub_private_repo if private is None else private
    return Repository.open(name, token or args.hub_token, private, args.hub_revision)


def check_hub(args: TrainingArguments) -> None:
    """Collective. Before the wait for the weights."""
    if args.push_to_hub:
        with failing_together():
            if own_rank() == 0:
                open_repository(args)


class Uploads:
    """Checkpoints go up while the training goes on, and one that fails gives a warning."""

    def __init__(self, repository: Repository, args: TrainingArguments) -> None:
        self.repository, self._args = repository, args
        self._under_way: dict[Path, Future[None]] = {}

    @property
    def folders_in_use(self) -> list[Path]:
        return [folder for folder, upload in self._under_way.items() if not upload.done()]

    def push_checkpoint(self, folder: Path, model_files: Collection[str], step: int) -> None:
        if self._args.hub_strategy != HubStrategy.END and (self._args.hub_always_push or not self.folders_in_use):
            self._under_way[folder] = self.repository.api.run_as_future(self._upload, folder, model_files, step)

    def push_output(self, message: str | None, *, blocking: bool, token: str | None, revision: str | None) -> Any:
        """All that the stock Trainer would, which leaves out checkpoints."""
        self.wait()
        folder, repository = Path(self._args.output_dir or "."), self.repository
        if token or revision not in (None, repository.revision):
            repository = Repository.open(
                repository.name, token or repository.api.token, None, revision or repository.revision
            )
        files = [name for name in files_in(folder) if not name.startswith(("_", f"{PREFIX_CHECKPOINT_DIR}-"))]
        if blocking:
            return repository.upload(folder, files, message)
        return repository.api.run_as_future(repository.upload, folder, files, message)

    def wait(self) -> None:
        while self._under_way:
            self._under_way.popitem()[1].result()

    def _upload(self, folder: Path, model_files: Collection[str], step: int) -> None:
        message = f"Training in progress, step {step}"
        places = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: folder.name}
        try:
            self.repository.upload(folder, model_files, message)
            if place := places.get(HubStrategy(self._args.hub_strategy)):
                files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
                self.repository.upload(folder, files, f"{message}, checkpoint", path_in_repo=place)
        except FlashPipeError as error:
            warnings.warn(f"{folder.name} was not uploaded, and the training goes on: {error.__cause__}", stacklevel=1)
