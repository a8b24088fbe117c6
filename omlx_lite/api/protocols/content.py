"""Content parts to text, the same way in every protocol.

An image becomes a marker. Any other part that is not text is rendered as JSON or replaced by a
placeholder. None is dropped.
"""

import base64
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator
from pydantic_core import PydanticCustomError

from omlx_lite.chat.json_schema import to_dict
from omlx_lite.chat.tools import format_tool_definition
from omlx_lite.errors import RequestError
from omlx_lite.images import IMAGE_PLACEHOLDER, ImageFile
from omlx_lite.json_codec import format_json
from omlx_lite.types import PART_SEPARATOR, Json, Message, Role, Tool

FILE_PLACEHOLDER = "[file omitted]"
ENCRYPTED_PLACEHOLDER = "[encrypted content omitted]"
_TEXT_TYPES = {"text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"}
_MEDIA_TYPE = re.compile(
    r"(input|output)_(image|audio|video|file)\w*|(image|audio|video)_url|computer_screenshot|container_upload"
)
# These are also common values of "type" in a tool's data, so they need a payload to be media.
_AMBIGUOUS_MEDIA_TYPES = {"image", "audio", "video", "file", "document"}
_TEXT_MEDIA_TYPE = re.compile(r"text/|application/(json|xml|(x-)?yaml)")
_DATA_URL = re.compile(r"data:([^,]{0,200});base64,")
_MEDIA_TYPE_KEYS = ("media_type", "mimeType", "mime_type", "mediaType")
_OPAQUE_KEYS = {"encrypted_content", "encrypted_stdout", "encrypted_index"}


def _check_content(value: Any) -> Any:
    if not isinstance(value, str | list | dict):
        raise PydanticCustomError("content", "Input should be a string or a list of parts")
    return value


Content = Annotated[Any, AfterValidator(_check_content)]


def to_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [] if content is None else [content]


def get_part_type(part: Any) -> str:
    kind = to_dict(part).get("type")
    return kind if isinstance(kind, str) else ""


class ContentRenderer:
    def __init__(self, tools: Mapping[str, Tool] | None = None) -> None:
        """`tools` resolves `tool_reference` blocks."""
        self._tools = tools or {}
        self._has_media = False
        self._images: list[ImageFile] | None = None  # None: an image becomes a placeholder

    def create_message(
        self, role: Role, content: Any, index: int, label: str = "", **fields: Any
    ) -> Message:
        """`label` precedes the text."""
        self._has_media, self._images = False, None if role == "assistant" else []
        parts = self._render_parts(content)
        images, self._images = self._images or (), None
        text = label + PART_SEPARATOR.join(parts)
        fields |= {"has_media": self._has_media, "images": images}
        return Message(
            role, text, index=index, parts=parts if role != "assistant" else [], **fields
        )

    def render_text(self, content: Any) -> str:
        return PART_SEPARATOR.join(self._render_parts(content))

    def _render_parts(self, content: Any) -> list[str]:
        parts = to_parts(content)
        texts = [self._render_known_part(part) for part in parts]
        if parts and all(text is None for text in texts):  # such as a tool's list of objects
            return [format_json(self._replace_payloads(content))]
        pairs = zip(parts, texts, strict=True)
        return [
            format_json(self._replace_payloads(p)) if text is None else text
            for p, text in pairs
            if text != ""
        ]

    def _render_known_part(self, part: Any) -> str | None:
        if not isinstance(part, dict):
            return part if isinstance(part, str) else None
        kind = get_part_type(part)
        text = next((part[key] for key in ("text", "refusal") if part.get(key) is not None), None)
        if kind in _TEXT_TYPES and (isinstance(text, str) or {"content", "value"}.isdisjoint(part)):
            return text or "" if isinstance(text, str | None) else None
        if part.keys() == {"text"} and isinstance(text, str):
            return text
        if kind == "search_result" and "content" in part:
            return self._render_document(part, self.render_text(part["content"]))
        if kind == "compaction":
            return self.render_text(part.get("content")) or ENCRYPTED_PLACEHOLDER
        if kind == "tool_reference":
            name = str(part.get("tool_name") or part.get("name"))
            return (
                format_json(format_tool_definition(self._tools[name]))
                if name in self._tools
                else None
            )
        return self._render_media(part) if _is_media(part) else None

    def _render_media(self, part: Json) -> str:
        source = to_dict(part.get("source")) or to_dict(part.get("file")) or part
        if source.get("type") in ("text", "content"):
            return self._render_document(
                part, self.render_text(source.get("data") or source.get("content"))
            )
        data = source.get("file_data") or source.get("data")
        media_type = str(source.get("media_type"))
        if isinstance(data, str):
            url = _DATA_URL.match(data)
            if _TEXT_MEDIA_TYPE.match(url[1] if url else media_type):
                return self._render_document(
                    part | source, _decode_text_file(data[url.end() if url else 0 :])
                )
        kind, file = get_part_type(part), _find_image_file(part, source)
        if not ("image" in kind or "screenshot" in kind or file.description.startswith("image/")):
            self._has_media = True
            return FILE_PLACEHOLDER
        if self._images is None:
            return IMAGE_PLACEHOLDER
        self._images.append(file)
        return file.marker

    def _render_document(self, part: Json, text: str) -> str:
        keys = ("title", "filename", "source", "context")
        return (
            "".join(f"{key}: {part[key]}\n" for key in keys if isinstance(part.get(key), str))
            + text
        )

    def _replace_payloads(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._replace_payloads(item) for item in value]
        if not isinstance(value, dict):
            return value
        if (_is_media(value) or get_part_type(value) == "tool_reference") and (
            text := self._render_known_part(value)
        ):
            return text
        return {
            key: ENCRYPTED_PLACEHOLDER if key in _OPAQUE_KEYS else self._replace_payloads(item)
            for key, item in value.items()
            if key != "cache_control"
        }


def _is_media(part: Json) -> bool:
    kind = get_part_type(part)
    if kind not in _AMBIGUOUS_MEDIA_TYPES:
        return bool(_MEDIA_TYPE.fullmatch(kind))
    has_source = isinstance(part.get("source"), dict) or isinstance(part.get("file"), dict)
    has_data = "data" in part and not part.keys().isdisjoint(_MEDIA_TYPE_KEYS)
    return (
        has_source or has_data or not {"file_data", "base64", "image", "image_url"}.isdisjoint(part)
    )


def _find_image_file(part: Json, source: Json) -> ImageFile:
    """`source` is the object in `part` that has its data, or `part` itself."""
    source = to_dict(part.get("image_url")) or to_dict(part.get("image")) or source
    media_type = next((str(source[key]) for key in _MEDIA_TYPE_KEYS if source.get(key)), "no type")
    for key in ("data", "base64", "file_data", "url", "image_url", "image"):
        if isinstance(value := source.get(key), str) and value:
            if url := _DATA_URL.match(value):
                return ImageFile(value[url.end() :], url[1][:60] or "no type")
            if "url" in key or ":" in value[:12]:
                return ImageFile("", "a URL or a path, and not a base64 data URL")
            return ImageFile(value, media_type[:60])
    return ImageFile("", "a file id" if source.get("file_id") else "empty")


def _decode_text_file(data: str) -> str:
    try:
        return base64.b64decode(data).decode("utf-8-sig")
    except ValueError:
        raise RequestError("A text file is not base64-encoded UTF-8.", param="messages") from None
