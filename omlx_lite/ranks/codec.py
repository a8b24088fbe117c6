"""A step as nested lists of numbers and strings. Decoding builds only the classes listed here."""

import dataclasses
from collections.abc import Mapping
from typing import Any, get_args

from omlx_lite.cache import spec
from omlx_lite.cache.block_hash import CacheKey
from omlx_lite.engine.request import EngineRequest
from omlx_lite.engine.step import Operation, ScheduledRequest
from omlx_lite.images import ImageInput, ImageSpan
from omlx_lite.model_info import ModelInfo, PartInfo, TowerInfo
from omlx_lite.storage.model_files import ModelFiles
from omlx_lite.types import SamplingParams

_CLASSES: list[Any] = [
    *get_args(Operation),
    *(ScheduledRequest, EngineRequest, SamplingParams, CacheKey, ImageSpan, ImageInput),
    *(ModelInfo, PartInfo, TowerInfo, spec.ArraySpec, spec.RecurrentSpec, spec.DraftSpec),
    *(spec.AttentionSpec, spec.QuantizedAttentionSpec),
]
_CLASS_INDICES = {cls: index for index, cls in enumerate(_CLASSES)}


def encode_value(value: Any) -> Any:
    """A list starts with the index of its class, or with the name of a built-in kind."""
    if value is None or isinstance(value, int | float | str):
        return value
    if (index := _CLASS_INDICES.get(type(value))) is not None:
        if not isinstance(value, tuple):  # a field that is not compared is not data
            value = [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
        return [index, *map(encode_value, value)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, ModelFiles):
        return ["files", str(value.directory)]
    if isinstance(value, Mapping):
        return ["dict", *map(encode_value, value.items())]
    if type(next(iter(value), None)) is int and set(map(type, value)) == {int}:
        return ["ints", *value]  # token ids, of which there may be too many for a loop
    return ["tuple", *map(encode_value, value)]


def decode_value(data: Any, files: Mapping[str, ModelFiles]) -> Any:
    """`files` has this rank's copy of each of rank 0's model directories."""
    if not isinstance(data, list):
        return data
    kind, *items = data
    if kind == "ints":
        return tuple(items)
    if kind == "bytes":
        return bytes.fromhex(items[0])
    if kind == "files":
        return files[items[0]]
    values = tuple(decode_value(item, files) for item in items)
    return (
        values if kind == "tuple" else dict(values) if kind == "dict" else _CLASSES[kind](*values)
    )
