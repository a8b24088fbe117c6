"""Image files and content parts for the tests."""

import base64
import io

import numpy as np
from PIL import Image


def create_image(width=320, height=224, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)


def encode_image(image, image_format="PNG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def create_data_url(image):
    """`image` is a file's bytes, or an image to save as a PNG."""
    data = image if isinstance(image, bytes) else encode_image(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(image):
    return {"type": "image_url", "image_url": {"url": create_data_url(image)}}
