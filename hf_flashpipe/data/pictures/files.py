"""Finds and opens a picture. Nothing is ever fetched."""

import base64
import binascii
import hashlib
import io
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import datasets
import huggingface_hub.constants
import numpy as np
from PIL import Image, ImageOps

from hf_flashpipe.data.formats.cells import describe
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.limits import MAX_PICTURE_BYTES, MAX_PICTURE_PIXELS
from hf_flashpipe.paths import with_home

FEATURE = datasets.List({"path": datasets.Value("string"), "bytes": datasets.Value("large_binary")})

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # for some others, Pillow runs a program
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)


class Picture(TypedDict):
    """With `bytes`, its `path` is only a name."""

    path: str | None
    bytes: bytes | None


@dataclass(frozen=True)
class Folders:
    """Where relative paths start, in order. Data from the hub may not name the user's other files."""

    starts: Sequence[Path] = (Path(),)
    is_confined: bool = False

    def find(self, given: object) -> Picture:
        """From a path, a data URL, bytes, or a picture as `datasets` stores one."""
        name = given.get("path") if isinstance(given, dict) else None
        value = (given.get("bytes") or name) if isinstance(given, dict) else given
        if isinstance(value, str) and (prefix := _DATA_URL.match(value)):
            value = from_base64(value[prefix.end() :])
        if isinstance(value, bytes):
            _require_small(len(value), "in its data")
            return {"path": name and Path(name).name, "bytes": value}
        if not isinstance(value, str) or not value.strip():
            raise BadRow(f"has {describe(given)} for a picture. Give a file's path, or the picture itself.")
        if _URL.match(value.strip()):
            raise BadRow(f"has a picture at {value!r:.100}, but nothing is fetched. Download it, and give its path.")
        return {"path": str(self._resolve(value.strip().removeprefix("file://"))), "bytes": None}

    def _resolve(self, name: str) -> Path:
        try:
            tried = [Path(start, with_home(name)).absolute() for start in self.starts or [Path()]]
            found = next(filter(Path.is_file, tried), None)
        except (OSError, ValueError) as error:
            raise BadRow(f"has {name!r:.100} for a picture, which is no path. Give one, or a data: URL.") from error
        caches = datasets.config.HF_DATASETS_CACHE, huggingface_hub.constants.HF_HUB_CACHE
        allowed = [Path(folder).resolve() for folder in (*self.starts, *caches)]
        if self.is_confined and not (found and any(map(found.resolve().is_relative_to, allowed))):
            raise BadRow(f"has the picture {name!r:.100}, which is not in data.image_folder. Set that to its folder.")
        if found is None:
            places = " or ".join(dict.fromkeys(map(str, tried)))
            raise BadRow(f"has the picture {name!r:.100}, but there is no file {places}. Mend its path.")
        return found


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise BadRow(f"has a picture that is not valid base64 ({error}). Encode it again.") from error


def open_picture(picture: Picture) -> Image.Image:
    """In RGB, upright, and on white where it is transparent."""
    name = f"the picture {picture['path']}" if picture["path"] else "a picture"
    source = Path(picture["path"] or "") if picture["bytes"] is None else io.BytesIO(picture["bytes"])
    try:
        if isinstance(source, Path):
            _require_small(source.stat().st_size, f"in {source}")
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PICTURE_PIXELS:
                raise Image.DecompressionBombError
            if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's JPEG with its preview
                raise BadRow(f"has {name}, which has several frames, but video is not trained on. Save one frame.")
            if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
                raise BadRow(f"has {name}, whose values have no fixed range. Save it in 8 or 16 bits, without a sign.")
            upright = _in_8_bits(ImageOps.exif_transpose(image)).convert("RGBA")
    except Image.DecompressionBombError:
        raise BadRow(f"has {name}, which is above the limit of {MAX_PICTURE_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError) as error:
        cause = f"it is no {', '.join(_FORMATS)}" if isinstance(error, Image.UnidentifiedImageError) else error
        raise BadRow(f"has {name}, which can't be read: {cause}. Replace it, or remove the row.") from error
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip greys of 16 bits, which leaves a scan all white."""
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode.startswith("I") else image


def digest(pictures: Sequence[Picture]) -> int:
    """Of their contents, in 64 bits."""
    found = hashlib.blake2b(digest_size=8)
    for picture in pictures:
        found.update(picture["bytes"] or Path(picture["path"] or "").read_bytes())
    return int.from_bytes(found.digest(), signed=True)


def name_of(picture: Picture) -> str:
    return Path(picture["path"]).name if picture["path"] else "stored"


def _require_small(size: int, where: str) -> None:
    if size > MAX_PICTURE_BYTES:
        raise BadRow(
            f"has a picture of {size:,} bytes {where}, above the limit of {MAX_PICTURE_BYTES:,}. Scale it down."
        )
