"""Finds the picture of a question, and reads MME and Visual Genome Relation as they are published."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

lazy from PIL.Image import Image

from untilt.model import Picture

from .row import Row, is_blank
from .rows import PICTURES, is_file

IMAGE = ("image", "picture", "photo", "image_path", "img", "file_name", "filename")
MME_LINE = re.compile(r"(?:(?P<image>[^\t]+)\t)?(?P<question>[^\t]+)\t(?P<answer>yes|no)\s*", re.IGNORECASE)
# Our own instruction takes its place, in both orders.
MME_INSTRUCTION = re.compile(r"Please answer yes or no\.?$", re.IGNORECASE)
MME_SUBTASK = "mme subtask"  # no column of a file has a space in its name
CAPTION_QUESTION = 'Is "{}" the correct caption for this picture?'
BOX = ("bbox_x", "bbox_y", "bbox_w", "bbox_h")


def as_questions(row: Row) -> Iterator[Row]:
    """Rows of those two benchmarks become ordinary yes/no rows. Others stay as they are."""
    if "true_caption" in row.fields:
        kept = {name: value for name, value in row.fields.items() if name in (*IMAGE, *BOX)}
        for column, answer in (("true_caption", "yes"), ("false_caption", "no")):
            question = CAPTION_QUESTION.format(row.text(row.require(column, [column]), required=True))
            yield replace(row, fields=kept | {"question": question, "answer": answer})
    elif set(row.fields) == {"text"} and (line := MME_LINE.fullmatch(row.text("text"))):
        # The subtask is the folder's name, or with the pictures in `images`, that of the folder above.
        folder = row.folder.parent if row.folder.name == "questions_answers_YN" else row.folder
        fields = line.groupdict() | {"image": line["image"] or Path(row.file).stem, MME_SUBTASK: folder.name}
        yield from as_questions(replace(row, fields=fields, folder=folder))
    elif isinstance(asked := row.fields.get("question"), str) and MME_INSTRUCTION.search(asked):
        subtask = row.fields.get(MME_SUBTASK) or row.fields.get("category")
        yield replace(
            row,
            fields=row.fields
            | {"question": MME_INSTRUCTION.sub("", asked), MME_SUBTASK: subtask if has_picture(row) else ""},
        )
    else:
        yield row


def has_picture(row: Row) -> bool:
    """A column such as `filename` may as well say where a question came from."""
    value = row.fields.get(column := row.find(IMAGE) or "")
    return not is_blank(value) and (
        column == "image" or not isinstance(value, str) or value.strip().lower().endswith(PICTURES)
    )


def find_picture(row: Row) -> Picture | None:
    """None if the row names a picture that is not there."""
    value, box = row.fields[row.find(IMAGE) or ""], _box(row)
    if isinstance(value, dict):  # how the hub and Parquet files hold a picture
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes | Image):
        return Picture.of(value, box)
    # ScienceQA keeps each picture in a folder named after its split and its record.
    own = Path(row.text("split"), row.place.rpartition(" ")[2])
    folders = [row.folder / inner for inner in (own, "images" / own) if "lecture" in row.fields] or [
        row.folder,
        row.folder / "images",
    ]
    name = str(value).strip().replace("\\", "/")
    paths = (folder / f"{name}{ending}" for ending in ("", *PICTURES) for folder in folders)
    return next((Picture.of(path, box) for path in paths if is_file(path)), None)


def _box(row: Row) -> tuple[int, ...]:
    if not all(row.text(name) for name in BOX):
        return ()
    try:
        left, top, width, height = (round(float(row.text(name))) for name in BOX)
    except ValueError, OverflowError:
        raise row.error(f"{', '.join(BOX)} should be numbers.") from None
    return left, top, left + width, top + height
