"""A contact sheet that shows one image under many transformations."""

import io
import math
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from athena.core import seeds
from athena.core.image_io import to_pil_image
from athena.transforms import Transform

# In pixels.
_THUMBNAIL_SIDE = 150
_MARGIN = 6
_CAPTION_HEIGHT = 18

_MAX_COLUMNS = 8
_MAX_CAPTION_LENGTH = 30


def render_contact_sheet(image: Tensor, transforms: Sequence[Transform]) -> bytes:
    """Draw a grid of captioned thumbnails.

    Args:
        image: Float32 [C,H,W] in [0,1].
        transforms: One or more transformations. Those that need statistics are fitted on `image`.

    Returns:
        The content of a PNG file.
    """
    scale = _THUMBNAIL_SIDE / max(image.shape[1:])
    height, width = (max(1, round(side * scale)) for side in image.shape[1:])
    cell_width = _THUMBNAIL_SIDE + _MARGIN
    cell_height = height + _CAPTION_HEIGHT + _MARGIN
    column_count = min(_MAX_COLUMNS, len(transforms))
    row_count = math.ceil(len(transforms) / column_count)
    sheet = Image.new("RGB", (column_count * cell_width + _MARGIN, row_count * cell_height + _MARGIN), "white")
    drawing = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(10)
    resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    for index, transform in enumerate(transforms):
        row, column = divmod(index, column_count)
        left = _MARGIN + column * cell_width
        top = _MARGIN + row * cell_height
        with seeds.seeded(0, transform.name):
            transformed = transform.fit(image[None]).run(image[None])[0]
        sheet.paste(to_pil_image(transformed).resize((width, height), resampling), (left, top))
        drawing.text((left, top + height + 2), transform.name[:_MAX_CAPTION_LENGTH], fill="black", font=font)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return buffer.getvalue()
