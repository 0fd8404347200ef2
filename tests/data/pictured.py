"""A tiny vision model with a real processor, and rows that ask for a picture's colour."""

import io
import json

import pytest
from PIL import Image
from transformers import Idefics3ImageProcessorPil, Idefics3Processor

from tests.models.pictures.seeing import PATCH, tiny_seeing
from tests.tiny import tiny_tokenizer

COLOURS = ("red", "green", "blue", "white")
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}:{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def save_seeing_model(folder):
    """A picture becomes four tokens, and a wide one several tiles of those."""
    if getattr(Idefics3ImageProcessorPil, "is_dummy", False):
        pytest.skip("this release of transformers needs torchvision for the processor")
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.unk_token
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_special_tokens({"additional_special_tokens": ["<global-img>", *tiles]})
    sizes = {"size": {"longest_edge": 8 * PATCH}, "max_image_size": {"longest_edge": 4 * PATCH}}
    images = Idefics3ImageProcessorPil(**sizes, do_image_splitting=False)
    processor = Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    model = tiny_seeing("idefics3")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.image_token_id = processor.image_token_id
    for part in (model, processor):
        part.save_pretrained(folder)
    return folder


def picture_bytes(colour="red", size=(20, 12), kind="PNG", **options):
    Image.new("RGB", size, colour).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def write_pictures(folder):
    for index, colour in enumerate(COLOURS):
        (folder / f"{colour}.png").write_bytes(picture_bytes(colour, (20, 8 + 6 * index)))


def turns(question, answer=None):
    return [{"role": "user", "content": question}, *[{"role": "assistant", "content": answer}] * (answer is not None)]


def write_rows(folder, rows, name="train.jsonl"):
    write_pictures(folder)
    (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder / name
