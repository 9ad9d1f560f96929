"""Rows with images, in the layouts of TRL, verl, LLaVA and OpenAI."""

import base64
import json
import os
from io import BytesIO

import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
from tiny_vision import picture

from sapwood.config.data import DataConfig
from sapwood.data import load_tasks
from sapwood.errors import DataError
from sapwood.records import images
from sapwood.records.images import Image

A, B = picture(1), picture(2)


def file_of(image, form="PNG", **options):
    image.save(file := BytesIO(), form, **options)
    return file.getvalue()


def url_of(image):
    return f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"


def load(rows, needs="prompt", **settings):
    return load_tasks(rows, DataConfig(**settings), needs=needs)


def refusal(rows, needs="prompt"):
    with pytest.raises(DataError) as raised:
        load(rows, needs)
    return str(raised.value)


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": one} if type(one) is str else one for one in parts]}


def shown(messages):
    """Each message's text, with a letter in place of each image."""
    texts = []
    for message in messages:
        text = message["content"]
        for image in message.get("images", ()):
            text = text.replace("<image>", {A.tobytes(): "[A]", B.tobytes(): "[B]"}[image.open().tobytes()], 1)
        texts.append(text)
    return texts


BARE = {"type": "image"}
SAID = {"role": "assistant", "content": "ok"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "image": A}, ["[A]q"]),
        ({"prompt": "q", "chart": {"bytes": file_of(A), "path": None}}, ["[A]q"]),
        ({"prompt": "q", "Image": file_of(A)}, ["[A]q"]),
        ({"prompt": "q", "image_base64": url_of(A).partition(",")[2]}, ["[A]q"]),
        ({"prompt": [{"role": "system", "content": "s"}, user("q")], "images": [A, B]}, ["s", "[A][B]q"]),
        ({"prompt": [user("x", BARE, "y", BARE)], "images": [B, A]}, ["x[B]y[A]"]),
        ({"prompt": [user(BARE), SAID, user("y", BARE)], "images": [A, B]}, ["[A]", "ok", "y[B]"]),
        ({"prompt": [user("x", {"type": "image", "image": A})]}, ["x[A]"]),
        ({"prompt": [user("x", {"type": "image", "image": A})], "image": A}, ["x[A]"]),
        ({"prompt": [user({"type": "image_url", "image_url": {"url": url_of(A)}}, "q")]}, ["[A]q"]),
        ({"prompt": [{"role": "user", "content": "q", "images": [url_of(A)]}]}, ["[A]q"]),
        ({"problem": "x <image> y<image>", "images": [{"bytes": file_of(A)}, {"image": B}]}, ["x [A] y[B]"]),
        ({"prompt": [{"role": "user", "content": ["Is <image> a tag?", {"image": A}]}]}, ["Is [image] a tag?[A]"]),
        ({"conversations": [{"from": "human", "value": "<image>\nq"}, SAID], "image": A}, ["[A]\nq"]),
        ({"question": "q", "image_10": B, "image_2": A, "image_3": None}, ["[A][B]q"]),
    ],
)
def test_layouts(row, expected):
    (task,) = load([row])
    assert shown(task.prompt) == expected
    assert not any(data in repr(task.row) for data in ("iVBOR", "PNG", "PIL"))


@pytest.mark.parametrize("column", ["answer", "solution_image", "Mask"])
def test_an_image_that_may_show_the_answer_is_shown_only_if_it_is_named(column, tmp_path):
    A.save(path := tmp_path / "a.png")
    for row in {"prompt": "q", column: B}, {"prompt": "q", "image": str(path), column: B}:
        with pytest.raises(DataError, match=f"{column}: holds an image, which may give the answer away"):
            load([row])
    (task,) = load([row], image_key="image")
    assert shown(task.prompt) == ["[A]q"] and task.row[column] == B
    assert shown(load([row], image_key=column)[0].prompt) == ["[B]q"]


def test_a_file_that_a_row_only_mentions_is_not_read(tmp_path):
    A.save(path := tmp_path / "logo.png")
    row = {"prompt": "Who added this file?", "path": str(path)}
    with pytest.raises(DataError, match="path: names an image file, which may be no part of the prompt"):
        load([row])
    assert shown(load([row | {"prompt": "<image>q"}])[0].prompt) == ["[A]q"]


def test_a_phones_photo_is_sent_as_a_jpeg(tmp_path):
    A.save(path := tmp_path / "photo.jpg", "MPO", save_all=True, append_images=[A])
    assert Image.of(path).url.startswith("data:image/jpeg;")


def test_later_turns_of_a_demonstration_and_both_of_a_pair_have_their_images():
    (task,) = load([{"messages": [user(BARE, "x"), SAID, user("y", BARE), SAID], "images": [A, B]}], "response")
    assert (shown(task.prompt), shown(task.response)) == (["[A]x"], ["ok", "y[B]", "ok"])
    worse = SAID | {"content": "no"}
    (task,) = load([{"chosen": [user(BARE, "x"), SAID], "rejected": [user(BARE, "x"), worse], "images": [A]}], "pair")
    assert (shown(task.prompt), task.response, task.rejected) == (["[A]x"], [SAID], [worse])


def test_verls_parquet_and_a_dataset(tmp_path):
    import datasets

    prompt = [{"role": "user", "content": "<image>q"}]
    rows = [{"prompt": prompt, "images": [{"bytes": file_of(one), "path": None}]} for one in (A, B)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    dataset = datasets.Dataset.from_list([{"prompt": [user(BARE, "q")], "images": [one]} for one in (A, B)])
    for source in (tmp_path / "train.parquet", dataset):
        tasks = load(source)
        assert [shown(task.prompt) for task in tasks] == [["[A]q"], ["[B]q"]]
        assert tasks[0].row["images"] == tasks[0].prompt[0]["images"]


def test_a_path_is_beside_its_file_and_the_image_counts_as_the_row_does(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "q", "image": "a b.png"}))
    (tmp_path / "rows.csv").write_text('prompt,images\nq,"[""a b.png""]"\n')
    A.save(tmp_path / "a b.png")
    before, from_csv = load(tmp_path / "rows.jsonl"), load(tmp_path / "rows.csv")
    assert shown(before[0].prompt) == shown(from_csv[0].prompt) == ["[A]q"] and before[0].row["image"] == "a b.png"
    B.save(tmp_path / "a b.png")
    after = load(tmp_path / "rows.jsonl")
    assert after.fingerprint != before.fingerprint
    assert (after.found_in(before), from_csv.found_in(before)) == ([False], [True])
    with pytest.raises(DataError, match="has changed since it was checked"):
        shown(before[0].prompt)


def test_image_key_names_the_column(tmp_path):
    A.save(tmp_path / "a", "PNG")
    rows = [{"prompt": "q", "info": {"chart": chart}, "image": B} for chart in (str(tmp_path / "a"), [A, A], None)]
    assert [shown(task.messages) for task in load(rows, image_key="info.chart")] == [["[A]q"], ["[A][A]q"], ["q"]]
    with pytest.raises(DataError, match="image_key names a column that the row lacks"):
        load(rows, image_key="chart")


def test_an_embedded_image_counts_and_not_the_name_beside_it():
    tasks = load([{"question": "q", "image": "images/1.jpg", "decoded_image": A}])
    assert shown(tasks[0].prompt) == ["[A]q"] and "image: is not shown to the model" in tasks.warnings[0]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"image": "absent.png"}, "row 1, image: there is no image file 'absent.png' in"),
        ({"image": "python:3"}, "list the column in data.ignore_columns"),
        ({"image_url": "http://127.0.0.1:9/a.png"}, "no URL is fetched"),
        ({"image": b"not an image"}, "must be a file of one of these kinds"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n"}, "must be a file of one of these kinds"),
        ({"image": file_of(A)[:-200]}, "is damaged"),
        ({"image": file_of(A, "JPEG")[:-100]}, "is damaged"),
        ({"image": PIL.Image.new("L", (500, 2))}, "one side may be 200 times the other"),
        ({"image": [[0, 1], [1, 0]]}, "holds an array"),
        ({"image": A, "photo": B}, "could be the row's image, and so could 'photo'"),
        ({"prompt": "<image><image>q", "image": A}, "has 1 images, and the messages have places for 2"),
        ({"prompt": "<image>q"}, "The row has no image for it"),
        ({"prompt": [user(BARE, "q")]}, "has an image part with no image"),
        ({"prompt": [user("q"), SAID | {"images": [A]}, user("q")]}, "the model writes only text"),
    ],
)
def test_what_cannot_be_shown_is_refused(row, problem):
    assert problem in refusal([{"prompt": "q"} | row])


def test_limits_are_checked_before_decoding(tmp_path, monkeypatch):
    PIL.Image.new("1", (8000, 7000)).save(tmp_path / "wide.png")
    with (tmp_path / "long.png").open("wb") as file:
        file.truncate(images.MAX_IMAGE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.png")
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    for name, problem in {"wide": "8,000 by 7,000 pixels", "long": "32 MiB at most", "pipe": "no image file"}.items():
        assert problem in refusal([{"prompt": "q", "image": tmp_path / f"{name}.png"}])


def test_the_model_is_shown_what_a_viewer_shows():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    turned = Image.of(file_of(A, "JPEG", exif=exif))
    assert turned.size == turned.open().size == (16, 24)
    assert Image.of(file_of(PIL.Image.new("RGBA", (2, 2)))).open().getpixel((0, 0)) == (255, 255, 255)
    assert Image.of(file_of(PIL.Image.new("I;16", (2, 2), 128 << 8))).open().getpixel((0, 0)) == (128, 128, 128)
    assert Image.of(A.convert("CMYK")).open().size == A.size
