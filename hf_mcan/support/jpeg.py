"""Pictures for a page or a server."""

import base64
import io

from PIL.Image import Image


def as_jpeg(picture: Image, quality: int = 92) -> bytes:
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=quality, subsampling=0)
    return jpeg.getvalue()


def data_url(picture: Image, quality: int = 92) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(as_jpeg(picture, quality)).decode()}"
