"""The processor's own `apply_chat_template` is the oracle for a row's tokens."""

import base64
import functools
import socket
from unittest import mock

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.pictures.files import Folders, open_picture
from hf_flashpipe.data.preview import preview
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.models.weights.loading import Pretrained
from tests.data.pictured import picture_bytes, save_seeing_model, turns, write_pictures, write_rows
from tests.recipes.runs import recipe_in

ENCODED = base64.b64encode(picture_bytes(size=(20, 8))).decode()
TEXT = {"type": "text", "text": "Hue?"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_seeing_model(tmp_path_factory.mktemp("model"))


def load(model, data, *overrides):
    (folder := data.parent / "recipe").mkdir(exist_ok=True)
    recipe = recipe_in(folder, model, f"data.train={data}", "data.eval=null", *overrides)
    with mock.patch.object(socket, "create_connection", side_effect=AssertionError("nothing is fetched")):
        return recipe.load_data(Pretrained(model))


def shown(model, data, *overrides):
    return preview(*load(model, data, *overrides), rows=5)


def asking(part):
    return {"messages": turns([part, TEXT], "red")}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("Hue?", "red"), "images": ["red.png"]},
        {"messages": turns("Hue?", "red"), "image": "red.png"},
        asking({"type": "image"}) | {"images": ["red.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>Hue?"}, {"from": "gpt", "value": "red"}],
            "image": "red.png",
        },
        {"prompt": "Hue?", "completion": "red", "images": '["red.png"]'},
        {"instruction": "Hue?", "output": "red", "images": ["red.png"]},
        asking({"type": "image", "image": "red.png"}),
        asking({"type": "image", "path": "./red.png"}),
        asking({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}),
        asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}),
        asking({"inlineData": {"mimeType": "image/png", "data": ENCODED}}),
        asking({"image": {"format": "png", "source": {"bytes": ENCODED}}}),
    ],
)
def test_a_picture_is_read_however_it_is_given(row, model, tmp_path):
    text = shown(model, write_rows(tmp_path, [row]))
    picture = "<fake_token_around_image><global-img>⟨picture, 4 tokens⟩<fake_token_around_image>"
    assert f"(20 x 8)\nu:{picture}Hue?</s>a:⟦red</s>⟧" in text
    assert "Columns not used" not in text and "1 rows have pictures, which make 4 of the tokens" in text


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_pictures_may_be_stored_in_the_dataset(form, model, tmp_path):
    images = [[Image.new("RGB", (9, 7), "red")] * count for count in (2, 0)]
    features = datasets.Features(
        messages=[dict.fromkeys(("role", "content"), datasets.Value("string"))], images=[datasets.Image()]
    )
    rows = datasets.Dataset.from_dict({"messages": [turns("Hue?", "red")] * 2, "images": images}, features)
    (rows.to_parquet if form == "parquet" else rows.save_to_disk)(str(data := tmp_path / f"rows.{form}"))
    text = shown(model, data)
    assert "with stored (9 x 7), stored (9 x 7)" in text and text.count("⟨picture, 4 tokens⟩") == 2
    assert "\nu:Hue?</s>a:⟦red</s>⟧" in text


def test_tokens_are_the_processor_s_and_only_the_answers_are_labelled(model, tmp_path):
    def chat(picture):
        first, second = ([TEXT, picture("red.png")], [picture("white.png"), TEXT, picture("blue.png")])
        return [*turns(first, "yes"), *turns(second, "yes"), *turns([TEXT], "yes")]

    messages = chat(lambda name: {"type": "image", "path": name})
    messages[1]["weight"] = 0
    corpus, tokenizer = load(
        model, write_rows(tmp_path, [{"messages": messages}]), "data.image_options={do_image_splitting: true}"
    )
    [row], processor = corpus.parts["train"].tokens, AutoProcessor.from_pretrained(model, do_image_splitting=True)
    text = processor.apply_chat_template(chat(lambda _: {"type": "image"}))
    expected = processor(
        text=text,
        images=[Image.open(tmp_path / f"{name}.png") for name in ("red", "white", "blue")],
        add_special_tokens=False,
    )
    assert row["input_ids"] == expected["input_ids"][0] and row["tiles"] == len(expected["pixel_values"][0]) > 3
    hidden = tokenizer.decode([1 if label == -100 else label for label in row["labels"]]).split("<s>")
    assert [part for part in hidden if part] == ["yes</s>"] * 2 and row["labels"][: row["length"] // 2].count(
        -100
    ) == row["length"] // 2


def test_a_picture_that_is_replaced_is_read_again(model, tmp_path):
    data = write_rows(tmp_path, [{"messages": turns("Hue?", "red"), "image": "red.png"}])
    read = functools.partial(load, model, data, "data.image_options={do_image_splitting: true}")
    before = (corpus := read()[0]).parts["train"].tokens[0]["tiles"], corpus.identify()
    (tmp_path / "red.png").write_bytes(picture_bytes(size=(30, 30)))
    corpus = read()[0]
    assert corpus.parts["train"].tokens[0]["tiles"] != before[0] and corpus.identify() != before[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "has the picture 'gone.png', but there is no file .*gone.png"),
        ({"image": "cut.png"}, "has the picture .*cut.png, which can't be read"),
        ({"image": "train.jsonl"}, "can't be read: it is no PNG, JPEG"),
        ({"image": "huge.png"}, "above the limit of 64,000,000 pixels"),
        ({"image": "film.gif"}, "several frames, but video"),
        ({"image": "https://example.com/a.png"}, "nothing is fetched"),
        ({"image": 7}, "for a picture. Give a file's path"),
        (asking({"type": "image_url", "image_url": {"url": "http://example.com/a.png"}}), "nothing is fetched"),
        (asking({"type": "image", "source": {"type": "base64", "data": "%%"}}), "not valid base64"),
        (asking({"type": "image"}), "more places for pictures than the 0 in 'images'"),
        (asking({"type": "image"}) | {"images": ["red.png"] * 2}, "2 pictures in 'images', but places for 1"),
        (asking({"type": "input_audio", "input_audio": {"data": "AA=="}}), "a message with sound"),
        (asking({"inlineData": {"mimeType": "video/mp4", "data": "AA=="}}), "a message with video"),
        ({"messages": turns("Hue?", [{"type": "image", "path": "red.png"}])}, "in a turn by the assistant"),
        ({"messages": turns("<image>Hue?", "red")}, "has <image> in its text, but no picture"),
        ({"images": ["red.png"] * 9}, "would part its pictures from their text"),
    ],
)
def test_a_bad_picture_is_refused_with_its_row(row, message, model, tmp_path):
    (tmp_path / "cut.png").write_bytes(picture_bytes(size=(99, 99))[:60])
    Image.new("1", (8001, 8000)).save(tmp_path / "huge.png") if "huge" in str(row) else None
    (tmp_path / "film.gif").write_bytes(
        picture_bytes(kind="GIF", save_all=True, append_images=[Image.new("RGB", (20, 12))])
    )
    good = {"messages": turns("Hue?", "red")}
    with pytest.raises(FlashPipeError, match=f"train.jsonl, line 2, .*{message}"):
        load(model, write_rows(tmp_path, [good, good | row]), "data.max_length=40")


def test_a_photo_is_turned_upright_and_a_transparent_one_is_put_on_white(tmp_path):
    (exif := Image.Exif())[Image.ExifTags.Base.Orientation] = 6
    assert open_picture({"path": None, "bytes": picture_bytes(kind="JPEG", exif=exif)}).size == (12, 20)
    Image.new("RGBA", (2, 2)).save(tmp_path / "clear.png")
    assert open_picture(Folders([tmp_path]).find("clear.png")).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(("suffix", "dtype"), [("png", "<u2"), ("tiff", "<u2"), ("tiff", ">u2"), ("pgm", "<u2")])
def test_a_picture_of_16_bits_keeps_its_greys(suffix, dtype, tmp_path):
    Image.fromarray(np.array([[0, 100 * 257, 65535]], dtype)).save(path := tmp_path / f"scan.{suffix}")
    assert np.asarray(open_picture(Folders().find(str(path)))).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


@pytest.mark.parametrize("values", [np.float32([[0.5]]), np.int32([[-1000]])])
def test_a_picture_whose_white_is_unknown_is_refused(values, tmp_path):
    Image.fromarray(values).save(path := tmp_path / "scan.tiff")
    with pytest.raises(BadRow, match=r"scan\.tiff, whose values have no fixed range"):
        open_picture(Folders().find(str(path)))


def test_data_from_the_hub_can_name_no_picture_outside_its_folder(tmp_path):
    write_pictures(tmp_path)
    (inside := tmp_path / "inside").mkdir()
    for name in ("../red.png", str(tmp_path / "red.png")):
        with pytest.raises(BadRow, match=r"not in data\.image_folder"):
            Folders([inside], is_confined=True).find(name)
    assert Folders([tmp_path], is_confined=True).find("red.png")["path"] == str(tmp_path / "red.png")


def test_a_text_model_refuses_pictures(checkpoints, tmp_path):
    with pytest.raises(
        FlashPipeError, match=r"line 1, has a message with a picture, but the model has no vision tower"
    ):
        load(checkpoints[False], write_rows(tmp_path, [asking({"type": "image", "path": "red.png"})]))
    data = write_rows(tmp_path, [{"messages": turns("Hue?", "red"), "image": "red.png"}], "other.jsonl")
    with pytest.raises(FlashPipeError, match="whose 'image' is not empty, but the model has no vision tower"):
        load(checkpoints[False], data)


@pytest.mark.parametrize(
    ("override", "has_a_picture", "message"),
    [
        ("train_tower=true", False, "train_tower is set, but the data shows this model no picture"),
        ("data.image_folder=.", False, "data.image_folder is set, but the data holds no picture"),
        ("data.images=photos", True, "has no column 'photos'"),
        ("data.image_options={do_splitting: true}", True, "do_image_splitting"),
    ],
)
def test_a_setting_for_pictures_that_would_do_nothing_is_refused(override, has_a_picture, message, model, tmp_path):
    row = {"messages": turns("Hue?", "red"), "images": ["red.png"] * has_a_picture}
    with pytest.raises(FlashPipeError, match=message):
        load(model, write_rows(tmp_path, [row]), override)
