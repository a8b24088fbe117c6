"""Receiving a JSON body whose inline images may be much larger than all its other text.

Images are set aside as they arrive and parsed one by one, so no single call holds the GIL for long.
"""

import codecs
import re
import secrets
from typing import Any

from omlx_lite.errors import RequestError
from omlx_lite.json_codec import iterate_values, parse_json

MAX_BODY_BYTES = 64 * 2**20  # without images, and also of one image
MAX_TOTAL_BYTES = 512 * 2**20
MAX_JSON_VALUES = 2_000_000
MAX_SEPARATE_IMAGES = 10_000  # more are read as text
# A value that starts like a data URL, or like a PNG, JPEG, WebP or GIF file in base64.
_IMAGE_START = re.compile(rb':\s?(?="(?:data:image|iVBORw0|\\?/9j|UklGR|R0lGOD))')
_MAX_MATCH_BYTES = 16


class BodyReader:
    def __init__(self, declared_length: str) -> None:
        if declared_length.isdigit() and int(declared_length) > MAX_TOTAL_BYTES:
            raise _create_size_error()
        self.num_bytes = self._num_image_starts = self._image_bytes = 0
        self._text, self._scan_offset = bytearray(), 0
        self._open_image: list[bytes] = []  # the chunks of a string that has not ended
        self._images: dict[str, list[bytes]] = {}  # by the string that replaces each in the text

    def append_chunk(self, chunk: bytes) -> None:
        self.num_bytes += len(chunk)
        while chunk:
            chunk = self._append_image(chunk) if self._open_image else self._append_text(chunk)
        if (
            max(len(self._text), self._image_bytes) > MAX_BODY_BYTES
            or self.num_bytes > MAX_TOTAL_BYTES
        ):
            raise _create_size_error()

    def parse_body(self) -> Any:
        """Call it once: it frees the bytes."""
        text = self._text
        if len(text) > MAX_JSON_VALUES and sum(map(text.count, b",[{")) > MAX_JSON_VALUES:
            message = f"The request body has more than {MAX_JSON_VALUES:,} commas and brackets."
            raise RequestError(message)
        if text.startswith(codecs.BOM_UTF8):
            del text[: len(codecs.BOM_UTF8)]
        try:
            value = parse_json(text)
            text.clear()
            for item in iterate_values(value) if self._images else ():
                for key, child in item.items() if isinstance(item, dict) else ():
                    if isinstance(child, str) and len(child) == 32 and child in self._images:
                        item[key] = parse_json(b"".join(self._images.pop(child)))
        except ValueError as error:
            raise RequestError(f"The request body is not valid UTF-8 JSON: {error}") from None
        return value

    def _append_text(self, chunk: bytes) -> bytes:
        """Return the rest of `chunk`, if an image starts in it."""
        text = self._text
        text += chunk
        has_capacity = self._num_image_starts < MAX_SEPARATE_IMAGES
        if not (has_capacity and (match := _IMAGE_START.search(text, self._scan_offset))):
            self._scan_offset = max(len(text) - _MAX_MATCH_BYTES, self._scan_offset)
            return b""
        self._num_image_starts, self._image_bytes = self._num_image_starts + 1, 0
        self._open_image, rest = [b'"'], bytes(text[match.end() + 1 :])
        del text[match.end() :]
        return rest

    def _append_image(self, chunk: bytes) -> bytes:
        """Return the rest of `chunk`, if the image ends in it."""
        parts, (head, quote, rest) = self._open_image, chunk.partition(b'"')
        parts += [head] if head else []
        self._image_bytes += len(head)
        if quote:
            if parts[-1].endswith(b"\\"):  # the quote may be escaped, so this is other text
                self._text += b"".join([*parts, quote])
            else:
                self._images[name := secrets.token_hex(16)] = [*parts, quote]
                self._text += f'"{name}"'.encode()
            self._open_image, self._scan_offset = [], len(self._text)
        return rest


def _create_size_error() -> RequestError:
    text_size, total_size = MAX_BODY_BYTES // 2**20, MAX_TOTAL_BYTES // 2**20
    message = f"The request body exceeds {text_size} MB, or {total_size} MB with its images."
    return RequestError(message, status=413)
