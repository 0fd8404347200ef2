"""Draws pictures of coloured shapes with a question on each, and scores a model's answers to the held-out ones."""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

_SIDE = 256
_COLOURS = ("red", "green", "blue", "orange")
_CORNERS = {"circle": 48, "triangle": 3, "square": 4}
_PLACES = {"top left": (1, 1), "top right": (3, 1), "bottom left": (1, 3), "bottom right": (3, 3)}  # in quarters
_SHAPES_IN_A_PICTURE = 3
_ROWS = {"train": 400, "test": 40}


def _draw(path: Path, generator: random.Random) -> dict[str, str]:
    """The question's words say nothing of the answer."""
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    shown = {}
    for place in generator.sample(list(_PLACES), _SHAPES_IN_A_PICTURE):
        colour, shape = generator.choice(_COLOURS), generator.choice(list(_CORNERS))
        x, y = (_SIDE * quarter // 4 + generator.randint(-10, 10) for quarter in _PLACES[place])
        ImageDraw.Draw(image).regular_polygon((x, y, generator.randint(35, 50)), _CORNERS[shape], fill=colour)
        shown[place] = f"{colour} {shape}"
    image.save(path)
    place = generator.choice(list(_PLACES))
    return {"prompt": f"What is at the {place}?", "completion": shown.get(place, "nothing"), "image": path.name}


def draw(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    for part, count in _ROWS.items():
        rows = [_draw(folder / f"{part}-{number}.png", generator) for number in range(count)]
        (folder / f"{part}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")


@torch.no_grad()
def _count_right(model: Any, processor: Any, folder: Path) -> tuple[int, int]:
    """The answers that are the expected words, and those that name the right colour and shape in any words."""
    exact = loose = 0
    for row in map(json.loads, (folder / "test.jsonl").read_text("utf-8").splitlines()):
        parts = [{"type": "image", "path": str(folder / row["image"])}, {"type": "text", "text": row["prompt"]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        generated = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answer = processor.decode(generated, skip_special_tokens=True).strip().lower().removesuffix(".")
        named = {word for word in (*_COLOURS, *_CORNERS) if word in answer}
        exact += answer == row["completion"]
        loose += named == set(row["completion"].split()) - {"nothing"}
    return exact, loose


def score(folder: Path, adapter: str) -> None:
    """With stock transformers and PEFT."""
    name = json.loads(Path(adapter, "adapter_config.json").read_text("utf-8"))["base_model_name_or_path"]
    processor, base = AutoProcessor.from_pretrained(adapter), AutoModelForImageTextToText.from_pretrained(name)
    before = _count_right(base, processor, folder)
    after = _count_right(PeftModel.from_pretrained(base, adapter), processor, folder)
    for title, (exact, loose) in {"Before": before, "After": after}.items():
        print(f"{title}: of {_ROWS['test']} answers, {exact} are exact, and {loose} name the right colour and shape.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the pictures")
    parser.add_argument("--score", metavar="ADAPTER", help="a result's folder. Without it, the pictures are drawn")
    arguments = parser.parse_args(argv)
    if arguments.score:
        score(arguments.folder, arguments.score)
    else:
        draw(arguments.folder)


if __name__ == "__main__":
    main()
