"""Images in a request. They come as bytes, never as a path or an address, which the library would open."""

import base64
import io
from typing import Any

from warpnet.serve.errors import invalid

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # of the others, EPS would start Ghostscript
_MOST_PIXELS = 1 << 25


def is_data_url(item: object) -> bool:
    """Whether `item` is an image in the one form that no text can be mistaken for."""
    return isinstance(item, str) and item.startswith("data:image/")


def decode(items: list[Any], *, among_texts: bool) -> list[Any]:
    """The files in base64 strings or data URLs, after a look at their headers. Any texts stay as they are."""
    from PIL import Image

    files = []
    for index, item in enumerate(items):
        if among_texts and not is_data_url(item):
            files.append(item)
            continue
        text = item if isinstance(item, str) else ""
        try:
            data = base64.b64decode(text.partition(";base64,")[2] if text.startswith("data:") else text, validate=True)
            with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
                fits = image.width * image.height <= _MOST_PIXELS
        except Image.DecompressionBombError:
            fits = False
        except (OSError, ValueError, SyntaxError):
            expected = f"an image in base64 or a data URL; the formats are {', '.join(_FORMATS)}"
            raise invalid("input", f"input {index} is not {expected}, and paths and links are not followed") from None
        if not fits:
            raise invalid("input", f"input {index} has over {_MOST_PIXELS:,} pixels; scale it down")
        files.append(data)
    return files
