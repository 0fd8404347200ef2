"""Uploads what is already safe on the disk to a repository on the hub."""

import contextlib
import glob
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from huggingface_hub import CommitInfo, HfApi, get_token, is_offline_mode
from huggingface_hub.errors import HfHubHTTPError

from hf_flashpipe.errors import FlashPipeError

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ADAPTER = re.compile(r"adapter_(config\.json|model\.safetensors)")
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there"


@dataclass(frozen=True)
class Repository:
    name: str
    api: HfApi
    revision: str | None = None

    @classmethod
    def open(cls, name: str, token: str | bool | None, private: bool | None, revision: str | None = None) -> Self:
        """Creates it if need be, and checks that the token may write to it."""
        if is_offline_mode():
            raise FlashPipeError(
                f"Can't push to {name} in offline mode. Unset HF_HUB_OFFLINE, or leave push_to_hub out."
            )
        if not (isinstance(token, str) or get_token()):
            raise FlashPipeError(f"Can't push to {name} without a token. {_LOG_IN}.")
        api = HfApi(token=token)
        try:
            name = api.create_repo(name, private=private, exist_ok=True).repo_id
            _require_write_access(api, name)
            if revision is not None and not revision.startswith("refs/pr/"):
                api.create_branch(name, branch=revision, exist_ok=True)
        except Exception as error:  # the hub's client and its HTTP library share no base class
            raise FlashPipeError(
                f"Can't push to {name}. {_LOG_IN}, and check the name and the connection. The cause: {_said(error)}"
            ) from error
        return cls(name, api, revision)

    @property
    def url(self) -> str:
        return f"{self.api.endpoint}/{self.name}"

    def upload(self, folder: Path, files: Collection[str], message: str | None, **options: Any) -> CommitInfo:
        """`files` are relative to `folder`, and `options` are `upload_folder`'s."""
        try:
            return self.api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                allow_patterns=list(map(glob.escape, files)),
                delete_patterns=["*"] if options.get("path_in_repo") else self._shadowing(files) or None,
                commit_message=message,
                revision=self.revision,
                **options,
            )
        except Exception as error:
            raise FlashPipeError(
                f"The upload to {self.name} failed, and all is kept in {folder}. Try again with "
                f"`hf upload {self.name} {shlex.quote(str(folder))} . --exclude 'checkpoint-*' --exclude '.*'`. "
                f"The cause: {_said(error)}"
            ) from error

    def _shadowing(self, files: Collection[str]) -> list[str]:
        """An earlier model's files that would be loaded in place of these. The repository's history keeps them."""
        if not any(map(_WEIGHTS.fullmatch, files)):
            return []
        with contextlib.suppress(HfHubHTTPError):  # a repository with no commit has no listing
            present = self.api.list_repo_files(self.name, revision=self.revision)
            return [
                name for name in present if name not in files and (_WEIGHTS.fullmatch(name) or _ADAPTER.fullmatch(name))
            ]
        return []


def files_in(folder: Path) -> list[str]:
    """Without hidden ones."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts))


def _require_write_access(api: HfApi, name: str) -> None:
    """Creating a repository that exists succeeds with any token that can read it."""
    try:
        api.auth_check(name, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):  # a mirror may lack the call
            raise


def _said(error: Exception) -> str:
    return " ".join(str(error).split())
