"""Reading a client's JSON schema, which may be invalid or cyclic."""

import contextlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import regex

from omlx_lite.json_codec import iterate_values
from omlx_lite.types import Json

_VALUE_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
JSON_TYPES = frozenset().union(*_VALUE_TYPES.values())
_TYPE_ALIASES = {"str": "string", "text": "string", "int": "integer", "float": "number"}
_TYPE_ALIASES |= {"bool": "boolean", "list": "array", "dict": "object"}
_IMPLIED_TYPES = {
    **dict.fromkeys(["pattern", "minLength", "maxLength", "format"], "string"),
    **dict.fromkeys(["items", "prefixItems"], "array"),
    **dict.fromkeys(["properties", "additionalProperties"], "object"),
}
_APPLICATOR_KEYWORDS = ("anyOf", "oneOf", "allOf", "then", "else")


def get_value_types(value: Any) -> set[str]:
    return _VALUE_TYPES[type(value)]


def get_literals(schema: Json) -> list[Any] | None:
    """Return the values of `const` or `enum`, or None if the schema has neither."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def get_declared_types(schema: Json) -> set[str]:
    """Return the types that this schema's own keywords allow. Empty if they do not say."""
    names = (name.lower() for name in to_list(schema.get("type")) if isinstance(name, str))
    types = {_TYPE_ALIASES.get(name, name) for name in names} & JSON_TYPES
    types = types or set().union(*map(get_value_types, get_literals(schema) or ()))
    types = types or {name for keyword, name in _IMPLIED_TYPES.items() if keyword in schema}
    return types | {"null"} if types and schema.get("nullable") is True else types


def get_parameter_types(root: Json, name: str) -> set[str]:
    """Return the types that the property `name` may have. Empty if the schema does not say."""
    objects = list(_iterate_applicable_schemas(root, [root]))
    schemas = [to_dict(schema.get("properties")).get(name) for schema in objects]
    for schema in objects:
        for pattern, subschema in to_dict(schema.get("patternProperties")).items():
            with contextlib.suppress(regex.error, TimeoutError):
                schemas += [subschema] if regex.search(pattern, name, timeout=0.01) else []
    if all(schema is None for schema in schemas):
        keywords = ("additionalProperties", "unevaluatedProperties")
        schemas = [schema.get(keyword) for schema in objects for keyword in keywords]
    return set().union(*map(get_declared_types, _iterate_applicable_schemas(root, schemas)))


def get_parameter_names(root: Json) -> set[str]:
    schemas = _iterate_applicable_schemas(root, [root])
    return {name for schema in schemas for name in to_dict(schema.get("properties"))}


def resolve_reference(root: Json, reference: Any) -> Any:
    """Return the target of a `$ref` inside `root`, or None."""
    if not isinstance(reference, str):
        return None
    base, _, pointer = unquote(reference).partition("#")
    target: Any = root
    if base:
        target = _find_schema(root, "$id", base)
    if pointer and not pointer.startswith("/"):
        return _find_schema(target, "$anchor", pointer) or _find_schema(root, "$id", reference)
    for step in pointer.split("/")[1:]:
        children = (
            {str(i): item for i, item in enumerate(target)} if type(target) is list else target
        )
        target = to_dict(children).get(step.replace("~1", "/").replace("~0", "~"))
    return target


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def to_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _find_schema(root: Any, keyword: str, value: str) -> Json | None:
    return next((s for s in iterate_values(root) if to_dict(s).get(keyword) == value), None)


def _iterate_applicable_schemas(root: Json, schemas: list[Any]) -> Iterator[Json]:
    """Yield `schemas`, and every subschema that applies to the same value."""
    stack, visited_ids = list(schemas), set()
    while stack:
        if isinstance(schema := stack.pop(), dict) and id(schema) not in visited_ids:
            visited_ids.add(id(schema))
            yield schema
            stack += [item for key in _APPLICATOR_KEYWORDS for item in to_list(schema.get(key))]
            stack += to_dict(schema.get("dependentSchemas")).values()
            stack.append(resolve_reference(root, schema.get("$ref")))
