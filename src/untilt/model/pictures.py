"""A picture that goes with a prompt."""

from __future__ import annotations

import hashlib
import io
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

lazy from PIL import Image, ImageOps

from untilt.errors import InputError, first_line

View = Literal["mirror", "colour"]
# A turn of the colour wheel, of 256, that shows and still leaves every colour its name.
HUE_SHIFT = 8


def open_image(given: Any) -> Any:
    try:
        file = io.BytesIO(given) if isinstance(given, bytes) else given
        return ImageOps.exif_transpose(given if isinstance(given, Image.Image) else Image.open(file)).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        named = f" {given}" if isinstance(given, Path) else ""
        raise InputError(f"Cannot read the picture{named}: {first_line(error)}") from None


@dataclass(frozen=True, order=True)
class Picture:
    """Opened only when it is needed, so that many examples do not hold many images."""

    content: str
    """A digest of the file, so that a copy under another name is known as the same picture."""
    source: Path | bytes = field(compare=False, repr=False)
    box: tuple[int, ...] = ()
    """The part to crop to: left, top, right, bottom."""
    view: View | Literal[""] = ""

    @classmethod
    def of(cls, given: Any, box: tuple[int, ...] = ()) -> Picture:
        """From a path, a file's bytes or a PIL image."""
        if isinstance(given, Picture):
            return given
        if not isinstance(given, str | bytes | os.PathLike):
            open_image(given).save(file := io.BytesIO(), "PNG")
            given = file.getvalue()
        source = Path(given) if isinstance(given, str | os.PathLike) else given
        try:
            return cls(
                hashlib.sha256(source if isinstance(source, bytes) else source.read_bytes()).hexdigest(), source, box
            )
        except OSError as error:
            raise InputError(f"Cannot read the picture {source}: {first_line(error)}") from None

    def seen(self, view: View | Literal[""]) -> Picture:
        return replace(self, view=view)

    def open(self) -> Any:
        image = open_image(self.source)
        image = image.crop(self.box) if self.box else image
        if self.view == "colour":
            hue, *rest = image.convert("HSV").split()
            return Image.merge("HSV", [hue.point(lambda value: (value + HUE_SHIFT) % 256), *rest]).convert("RGB")
        return ImageOps.mirror(image) if self.view == "mirror" else image


class Shown(NamedTuple):
    """A picture in one prompt."""

    picture: Picture
    options: str
    """For the processor, as JSON."""
    head: int
    """How many of the prompt's tokens reach to the picture's end."""
    text: str
    """The whole prompt, which some models read together with the picture."""
