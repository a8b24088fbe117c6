"""Reading a YAML file into a pydantic model, with errors that name the line."""

import difflib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from omlx_lite.errors import SetupError

M = TypeVar("M", bound=BaseModel)
KeyLines: TypeAlias = dict[tuple[str, ...], int]
_TAG = "tag:yaml.org,2002:"


def read_yaml_file(
    path: Path,
    root_class: type[M],
    classes_by_depth: Mapping[int, Any],
    is_text: Callable[[tuple[str, ...]], bool],
) -> tuple[M, KeyLines]:
    """`classes_by_depth` gives the model whose keys are suggested for a misspelled key.

    Keys, and the values whose key path satisfies `is_text`, stay as written: `on` or `3.10`.
    """
    key_lines: KeyLines = {}
    try:
        data = path.read_bytes()
        _reject_no_break_space(path, data)
        yaml = YAML()
        yaml.version = (1, 1)  # `yes` and `on` are booleans
        document = None
        if (root := yaml.compose(data)) is not None:
            _tag_text(root, (), is_text)
            document = yaml.constructor.construct_document(root)
        return root_class.model_validate(_convert_node(document, (), key_lines)), key_lines
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}. Check --config.") from error
    except DuplicateKeyError as error:
        key = str(error.problem).split('"')[1]
        message = f"{key!r} is already set in this mapping. Remove one of them."
        raise SetupError(f"{path}, line {error.problem_mark.line + 1}: {message}") from error
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "Indent with spaces, and quote a value that contains * or a colon."
        raise SetupError(f"{path}, line {line}: {error.problem}. {advice}") from error
    except ValidationError as error:
        raise SetupError(
            f"{path}, {_describe_error(error, key_lines, classes_by_depth)}"
        ) from error
    except (YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise SetupError(f"{path} cannot be read: {cause}. Save it as UTF-8 YAML.") from error


def _reject_no_break_space(path: Path, data: bytes) -> None:
    """It looks like a space, but YAML reads it as part of a key or a value."""
    for line_number, line in enumerate(data.splitlines(), 1):
        if re.match(rb"""[^#"']*\xc2\xa0""", line):
            raise SetupError(
                f"{path}, line {line_number}: there is a no-break space, as in text copied from a "
                "web page. Type a plain space, or quote the value."
            )


def _tag_text(
    node: Node, path: tuple[str, ...], is_text: Callable[[tuple[str, ...]], bool]
) -> None:
    if isinstance(node, MappingNode):
        for key, value in node.value:
            if isinstance(key, ScalarNode) and key.tag != f"{_TAG}merge":
                key.tag = f"{_TAG}str"
            _tag_text(value, (*path, str(key.value)), is_text)
    elif isinstance(node, SequenceNode):
        for item in node.value:
            _tag_text(item, path, is_text)
    elif is_text(path) and node.tag != f"{_TAG}null":
        node.tag = f"{_TAG}str"


def _convert_node(node: Any, path: tuple[str, ...], key_lines: KeyLines) -> Any:
    """Return plain values, and record each key's line. A key without a value counts as unset."""
    if isinstance(node, list):
        return [_convert_node(item, path, key_lines) for item in node]
    if not isinstance(node, dict):
        return node
    for key, (line, *_) in (node.lc.data or {}).items():  # type: ignore[attr-defined]
        key_lines[*path, str(key)] = line + 1
    return {
        str(key): _convert_node(value, (*path, str(key)), key_lines)
        for key, value in node.items()
        if value is not None or len(path) == 1
    }


def _describe_error(
    error: ValidationError, key_lines: KeyLines, classes_by_depth: Mapping[int, Any]
) -> str:
    # A misspelled key also makes the right one missing, so it is reported first.
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    path = tuple(map(str, details["loc"]))
    line = next((key_lines[path[:n]] for n in range(len(path), 0, -1) if path[:n] in key_lines), 1)
    if details["type"] == "extra_forbidden":
        keys = list(classes_by_depth[len(path) - 1].model_fields)
        similar = difflib.get_close_matches(path[-1], keys, 1)
        advice = f"Did you mean {similar[0]!r}?" if similar else f"Valid keys: {', '.join(keys)}."
        return f"line {line}: unknown key {path[-1]!r}. {advice}"
    if details["type"] == "model_type":
        keys = list(classes_by_depth[len(path)].model_fields)
        details["msg"] = f"Expected keys, such as {' or '.join(f'`{key}:`' for key in keys[:2])}"
    return f"line {line}: {'.'.join(path) or 'the file'}: {details['msg']}."
