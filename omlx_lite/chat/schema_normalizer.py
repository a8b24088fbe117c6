"""Rewriting a client's JSON schema into the subset that llguidance enforces."""

import json
import logging
from graphlib import CycleError, TopologicalSorter
from typing import Any

from llguidance import LLMatcher

from omlx_lite.chat.json_schema import get_declared_types, resolve_reference, to_dict, to_list
from omlx_lite.errors import RequestError
from omlx_lite.json_codec import iterate_values
from omlx_lite.types import Json

# llguidance recurses over references and over properties, and a stack overflow kills the process.
MAX_SCHEMA_VALUES = 20_000
MAX_PROPERTIES = 1000
MAX_REFERENCE_DEPTH = 512

_SINGLE_SCHEMA_KEYWORDS = {"items", "additionalItems", "additionalProperties"}
_SCHEMA_LIST_KEYWORDS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties"}
_SCALAR_KEYWORDS = {
    *("type", "enum", "const", "required", "pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
}
# Without one of these a schema means something else, so `response_format` refuses them.
_LOGICAL_KEYWORDS = {
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$ref"),
}
# Unbounded whitespace is valid JSON, and a small model can generate it until the token limit.
_COMPILE_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,40}", "coerce_one_of": True}

log = logging.getLogger(__name__)


def normalize_schema(schema: Json, param: str) -> Json:
    """Return `schema` without unenforceable keywords, and with every `$ref` into root `$defs`."""
    if sum(1 for _ in iterate_values(schema)) > MAX_SCHEMA_VALUES:
        raise _create_error(f"it has more than {MAX_SCHEMA_VALUES:,} values", param)
    normalizer = _Normalizer(schema, param)
    normalized = normalizer.convert_root()
    if keywords := normalizer.relaxed_keywords:
        if param == "response_format" and (logical_keywords := keywords & _LOGICAL_KEYWORDS):
            raise _create_error(f"this use of {min(logical_keywords)} is not supported", param)
        log.info(
            "Schema keywords in %s that are not enforced: %s", param, ", ".join(sorted(keywords))
        )
    return normalized


def format_json_rule(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _COMPILE_OPTIONS})}"


def _create_error(cause: str, param: str) -> RequestError:
    return RequestError(f"The JSON schema in {param} cannot be enforced: {cause}.", param=param)


class _Normalizer:
    def __init__(self, root: Json, param: str) -> None:
        self.relaxed_keywords: set[str] = set()
        self._root, self._param = root, param
        self._targets: list[Any] = [root]
        self._target_indices = {id(root): 0}
        self._reference_depth = 0

    def convert_root(self) -> Json:
        definitions, total_depth = {}, 0
        for index, target in enumerate(self._targets):  # grows during the loop
            self._reference_depth = 0
            definitions[str(index)] = self._convert_schema(target, depth=1)
            total_depth += self._reference_depth
            if total_depth > MAX_REFERENCE_DEPTH:
                cause = f"its $refs nest more than {MAX_REFERENCE_DEPTH} levels in total"
                raise _create_error(cause, self._param)
        try:
            TopologicalSorter(
                {k: _list_direct_targets(s) for k, s in definitions.items()}
            ).prepare()
        except CycleError:
            raise _create_error("a $ref refers to itself", self._param) from None
        return {"$ref": "#/$defs/0", "$defs": definitions}

    def _convert_schema(self, schema: Any, depth: int) -> Any:
        if not isinstance(schema, dict):
            return schema is not False and {}
        if schema.get("not") in ({}, True):
            return False
        schema = self._drop_unsupported(self._rewrite_keywords(dict(schema)))
        converted: Json = {}
        for keyword, value in schema.items():
            if keyword in _SCHEMA_LIST_KEYWORDS and isinstance(value, list):
                converted[keyword] = [self._convert_schema(item, depth + 1) for item in value]
            elif keyword in _SINGLE_SCHEMA_KEYWORDS:
                converted[keyword] = self._convert_schema(value, depth + 1)
            elif keyword in _SCHEMA_MAP_KEYWORDS:
                converted[keyword] = {
                    name: self._convert_schema(item, depth + 1) for name, item in value.items()
                }
            elif keyword in _SCALAR_KEYWORDS:
                converted[keyword] = value
            elif keyword == "$ref" and (target := resolve_reference(self._root, value)) is not None:
                converted[keyword] = f"#/$defs/{self._register_target(target)}"
                self._reference_depth = max(self._reference_depth, depth)
            elif keyword in _LOGICAL_KEYWORDS or (keyword == "uniqueItems" and value):
                self.relaxed_keywords.add(keyword)
        return converted

    def _register_target(self, target: Any) -> int:
        if id(target) not in self._target_indices:
            self._target_indices[id(target)] = len(self._targets)
            self._targets.append(target)
        return self._target_indices[id(target)]

    def _rewrite_keywords(self, schema: Json) -> Json:
        """Express `nullable`, type aliases and `propertyNames` in supported keywords."""
        if "type" in schema and (types := get_declared_types(schema)):
            schema["type"] = sorted(types)
        names, values = to_dict(schema.get("propertyNames")), schema.get("additionalProperties", {})
        is_map = not schema.keys() & _SCHEMA_MAP_KEYWORDS
        if is_map and "enum" in names:
            properties = dict.fromkeys(map(str, to_list(names["enum"])), values)
            schema |= {"properties": properties, "additionalProperties": False}
        elif is_map and isinstance(names.get("pattern"), str):
            schema |= {
                "patternProperties": {names["pattern"]: values},
                "additionalProperties": False,
            }
        elif names.keys() - {"type"}:
            self.relaxed_keywords.add("propertyNames")
        required_names = map(str, to_list(schema.get("required")))
        if len({*to_dict(schema.get("properties")), *required_names}) > MAX_PROPERTIES:
            raise _create_error(
                f"an object has more than {MAX_PROPERTIES:,} properties", self._param
            )
        return schema

    def _drop_unsupported(self, schema: Json) -> Json:
        """Find unsupported keywords by compiling this level alone, with empty subschemas."""
        shallow = {keyword: schema[keyword] for keyword in schema if keyword in _SCALAR_KEYWORDS}
        for keyword in schema.keys() & _SCHEMA_MAP_KEYWORDS:
            value = schema[keyword]
            shallow[keyword] = {name: {} for name in value} if isinstance(value, dict) else value
        if _is_supported(shallow):
            return schema
        supported: Json = {}
        for keyword in sorted(shallow, key=lambda keyword: keyword.endswith("Properties")):
            if _is_supported(supported | {keyword: shallow[keyword]}):
                supported[keyword] = shallow[keyword]
                continue
            self.relaxed_keywords.add(keyword)
            del schema[keyword]
            if keyword in _SCHEMA_MAP_KEYWORDS:  # or it would forbid the names that were allowed
                schema.pop("additionalProperties", None)
        return schema


def _is_supported(schema: Json) -> bool:
    error = LLMatcher.validate_grammar(f"start: {format_json_rule(schema)}")
    return not error or "Unsatisfiable" in error.partition("\n")[0]


def _list_direct_targets(schema: Any) -> list[str]:
    """Return the definitions that apply to the same value as `schema`."""
    schema = to_dict(schema)
    branches = [item for key in ("allOf", "anyOf", "oneOf") for item in schema.get(key, ())]
    targets = [schema["$ref"].rpartition("/")[2]] if "$ref" in schema else []
    return targets + [target for branch in branches for target in _list_direct_targets(branch)]
