"""A request's images: inputs for a model that has a vision tower, and placeholders otherwise."""

import re
from dataclasses import replace

from omlx_lite.errors import ContextOverflowError, RequestError
from omlx_lite.images import IMAGE_MARKER, IMAGE_PLACEHOLDER, ImageInput
from omlx_lite.serving.served_model import ServedModel
from omlx_lite.types import PART_SEPARATOR, ChatRequest, Message

# Qwen's templates put nothing between an image and the parts around it.
_SEPARATED_MARKER = re.compile(
    f"(?:{PART_SEPARATOR})?({IMAGE_MARKER.pattern})(?:{PART_SEPARATOR})?"
)


def resolve_images(
    model: ServedModel, request: ChatRequest, max_tokens: int
) -> tuple[ChatRequest, dict[str, ImageInput]]:
    """Return the request to render, and its images by the digests in its markers."""
    images: dict[str, ImageInput] = {}
    messages, num_tokens = list(request.messages), 0
    for index, message in enumerate(messages):
        if not message.images:
            continue
        if not model.takes_images:
            messages[index] = _omit_images(message)
            continue
        if not model.max_len_with_images:
            raise RequestError("The vision tower does not fit into --memory.", param="messages")
        messages[index] = replace(message, text=_SEPARATED_MARKER.sub(r"\1", message.text))
        for file in message.images:
            try:
                images[file.digest] = model.image_processor.prepare_image(file)
            except ValueError as error:
                text = f"An image in the message at index {message.index} {error}."
                raise RequestError(text, param="messages") from None
            if (num_tokens := num_tokens + images[file.digest].num_tokens) > max_tokens:
                raise ContextOverflowError(num_tokens, max_tokens)  # before decoding the rest
    return replace(request, messages=messages), images


def _omit_images(message: Message) -> Message:
    text, *parts = (IMAGE_MARKER.sub(IMAGE_PLACEHOLDER, t) for t in (message.text, *message.parts))
    return replace(message, text=text, parts=parts, has_media=True)
