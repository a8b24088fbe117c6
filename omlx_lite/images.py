"""An image as it passes from a request to the vision tower."""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256, shake_128
from typing import Any, NamedTuple

IMAGE_PLACEHOLDER = "[image omitted]"
# Token ids from here up stand for an image's contents, so that every cache key covers them.
MIN_IMAGE_TOKEN_ID = 2**31
# In a message's text, this encloses an image's digest. No request can hold a lone surrogate.
_DELIMITER = "\ud802"
IMAGE_MARKER = re.compile(f"{_DELIMITER}([0-9a-f]{{64}}){_DELIMITER}")


@dataclass(frozen=True)
class ImageFile:
    """What a client sent as an image. It is not validated until a model needs it."""

    base64_data: str = field(repr=False)  # empty for a reference, such as a URL
    description: str  # for errors: its declared type, or the kind of reference

    @cached_property
    def digest(self) -> str:
        return sha256(self.base64_data.encode() or self.description.encode()).hexdigest()

    @property
    def marker(self) -> str:
        return _DELIMITER + self.digest + _DELIMITER


@dataclass(frozen=True)
class ImageInput:
    """An image as a grid of tokens."""

    digest: bytes  # of the file and of the preprocessing
    num_rows: int
    num_columns: int
    # Returns uint8 [patches, channels, pixels], and the mean and the standard deviation to
    # normalize each channel with. Called only if no cache has the image.
    load_pixels: Callable[[], Any] | None = field(default=None, compare=False, repr=False)

    @property
    def num_tokens(self) -> int:
        return self.num_rows * self.num_columns

    def compute_token_ids(self) -> "array[int]":
        data = bytearray(shake_128(self.digest).digest(4 * self.num_tokens))
        data[3::4] = data[3::4].translate(bytes(range(128, 256)) * 2)  # sets the highest bit
        return array("I", data)


class ImageSpan(NamedTuple):
    start: int
    image: ImageInput

    @property
    def end(self) -> int:
        return self.start + self.image.num_tokens
