"""Image files to patches. A file that was seen before is not decoded again."""

import base64
import io
import threading
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache
from PIL import Image, ImageOps, UnidentifiedImageError

from omlx_lite.errors import summarize_error
from omlx_lite.images import ImageFile, ImageInput

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200
MAX_MEMO_IMAGES, MAX_MEMO_PATCH_BYTES = 2**14, 2**28
_decoding_slots = threading.Semaphore(2)  # an image at the pixel limit takes about 1 GB


class ImageProcessor:
    def __init__(self, directory: Path, max_tokens: int) -> None:
        from transformers import Qwen2VLImageProcessorPil  # slow to import, and often not needed

        self._processor = processor = Qwen2VLImageProcessorPil.from_pretrained(directory)
        token_pixels = (processor.patch_size * processor.merge_size) ** 2
        # transformers calls these areas edges.
        max_area = min(processor.size["longest_edge"], max_tokens * token_pixels)
        min_area = min(processor.size["shortest_edge"], max_area // 2)
        self._size = {"shortest_edge": min_area, "longest_edge": max_area}
        self._settings = repr(
            (self._size, token_pixels, *processor.image_mean, *processor.image_std)
        )
        self._grids: LRUCache[str, tuple[int, int]] = LRUCache(MAX_MEMO_IMAGES)
        self._patches: LRUCache[str, Any] = LRUCache(MAX_MEMO_PATCH_BYTES, lambda a: a.nbytes)
        self._memo_lock = threading.Lock()

    def prepare_image(self, file: ImageFile) -> ImageInput:
        """Raises ValueError, with a message that continues "The image"."""
        with self._memo_lock:
            grid = self._grids.get(file.digest)
        grid = grid or self._process_file(file)[0]
        digest = sha256((file.digest + self._settings).encode()).digest()
        return ImageInput(digest, *grid, partial(self._load_pixels, file))

    def _load_pixels(self, file: ImageFile) -> Any:
        with self._memo_lock:
            patches = self._patches.pop(file.digest, None)  # the prefix cache keeps the result
        patches = self._process_file(file)[1] if patches is None else patches
        return patches, self._processor.image_mean, self._processor.image_std

    def _process_file(self, file: ImageFile) -> tuple[tuple[int, int], Any]:
        processor = self._processor
        # The device normalizes, so that the memo holds one byte for each value.
        with _decoding_slots:
            output = processor(
                [decode_image(file)], size=self._size, do_rescale=False, do_normalize=False
            )
        num_rows, num_columns = output["image_grid_thw"][0][1:] // processor.merge_size
        shape = (-1, 3, processor.temporal_patch_size, processor.patch_size**2)
        patches = output["pixel_values"].reshape(shape)[:, :, 0].astype(np.uint8)
        with self._memo_lock:
            grid = self._grids[file.digest] = int(num_rows), int(num_columns)
            self._patches[file.digest] = patches
        return grid, patches


def decode_image(file: ImageFile) -> Image.Image:
    """Return the first frame, upright, with 8 bits in each channel."""
    if not file.base64_data:
        raise ValueError(
            f"is {file.description}, and this server opens no URL, path or file id. "
            "Send the image inline, as base64"
        )
    try:
        image: Image.Image = Image.open(
            io.BytesIO(base64.b64decode(file.base64_data)), "r", FORMATS
        )
        is_too_large = image.width * image.height > MAX_PIXELS
        if not is_too_large:
            image.load()
            image = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        is_too_large = True
    except UnidentifiedImageError:
        raise ValueError(
            f"({file.description}) is damaged, or is not a PNG, JPEG, WebP or GIF file. "
            "Convert it to one of these formats"
        ) from None
    except Exception as error:
        raise ValueError(f"({file.description}) is damaged: {summarize_error(error)}") from None
    if is_too_large:
        raise ValueError(f"has more than {MAX_PIXELS:,} pixels. Send a smaller one")
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"has an aspect ratio above {MAX_ASPECT_RATIO}. Crop it")
    if image.mode.startswith("I"):  # 16-bit gray, which a conversion would clip
        values = np.asarray(image)
        is_clear = values == image.info.get("transparency", -1)
        return Image.fromarray(np.where(is_clear, 255, values >> 8).astype(np.uint8))
    return image  # the processor lays transparency on white
