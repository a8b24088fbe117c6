"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from platformdirs import user_data_path

from omlx_lite.errors import SetupError
from omlx_lite.units import parse_size

T = TypeVar("T")


def create_option(name: str, help_text: str, metavar: str | None = None) -> Any:
    variable = f"OMLX_LITE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", help=help_text, envvar=variable, metavar=metavar)


Model = Annotated[
    str | None,
    typer.Argument(
        help="A name from models.yaml, a hub id or a directory.", envvar="OMLX_LITE_MODEL"
    ),
]
ConfigFile = Annotated[
    Path | None,
    create_option("config", "The model list. Default: ./models.yaml, then the per-user one."),
]
Host = Annotated[str, create_option("host", "Any address but loopback needs --api-key.")]
Port = Annotated[int, create_option("port", "The server's port.")]
ApiKey = Annotated[str | None, create_option("api-key", "The key that clients must send.", "KEY")]
DataDirectory = Annotated[
    Path | None, create_option("data-dir", "Holds the disk cache and the reasoning store.")
]
Memory = Annotated[
    str | None,
    create_option(
        "memory", "One budget for weights, requests and cache. Default: at most 70% of RAM.", "SIZE"
    ),
]


def resolve_data_directory(path: Path | None) -> Path:
    return (path or user_data_path("omlx-lite")).expanduser().absolute()


def parse_option(parse: Callable[[str], T], name: str, text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise SetupError(f"--{name}: {error}") from None


def parse_optional_size(name: str, text: str | None) -> int | None:
    return None if text is None else parse_option(parse_size, name, text)
