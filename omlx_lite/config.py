"""models.yaml: its keys, and the lookup of a requested model."""

import contextlib
import logging
import re
import sys
import threading
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from platformdirs.unix import Unix
from pydantic import BaseModel, BeforeValidator, Field, JsonValue

from omlx_lite.errors import RequestError, SetupError
from omlx_lite.types import SamplingOptions, Task
from omlx_lite.yaml_file import KeyLines, read_yaml_file

STARTER_SOURCE = (
    "mlx-community/Qwen3.5-4B-4bit"
    if sys.platform == "darwin"
    else "HuggingFaceTB/SmolLM2-135M-Instruct"
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/({_HUB_ID.pattern})([/?#].*)?"
)

log = logging.getLogger(__name__)


class _SamplingConfig(SamplingOptions, extra="forbid"):
    pass


class ModelConfig(BaseModel, extra="forbid"):
    source: Annotated[str, Field(min_length=1)]  # after loading: a hub id or an absolute path
    draft_model: Annotated[str, Field(min_length=1)] | None = None  # resolved like `source`
    num_draft_tokens: Annotated[int, Field(ge=0, le=63)] | None = None
    task: Task | None = None  # None: inferred from the checkpoint
    kv_bits: (
        Annotated[Literal[4, 8], BeforeValidator(lambda v: {"4": 4, "8": 8}.get(str(v), v))] | None
    ) = None
    max_model_len: Annotated[int, Field(ge=16)] | None = None
    max_image_tokens: Annotated[int, Field(ge=4, le=16_384)] = 2048
    preserve_thinking: bool | None = None
    cache_reasoning_output: bool | None = None
    replay_reasoning: bool = True
    prefill_ahead: bool = True
    thinking_budget: Annotated[int, Field(ge=0)] | None = None
    chat_template: str | None = None  # after loading: an absolute path
    chat_template_kwargs: dict[str, JsonValue] = {}
    sampling: _SamplingConfig = _SamplingConfig()
    non_thinking_sampling: _SamplingConfig = _SamplingConfig()
    aliases: list[str] = []


class _ConfigFile(BaseModel, extra="forbid"):
    default: str | None = None
    models: Annotated[dict[str, ModelConfig], Field(min_length=1)]


@dataclass(frozen=True)
class _Origin:
    """What `load_config` read, so that it can be repeated."""

    path: Path | None
    model: str | None
    version: object


@dataclass(frozen=True)
class Config:
    default: str
    models: dict[str, ModelConfig]
    origin: _Origin | None = field(default=None, compare=False)

    def resolve_name(self, name: str | None) -> str:
        """Return the configured name for a request's `model`, which is never read as a path."""
        if not name or name in self.models:
            return name or self.default
        candidates = sorted(self.models, key=lambda candidate: candidate != self.default)
        for matches in (str.__eq__, fnmatchcase):  # a pattern must not hide a pulled model's name
            for candidate in candidates:
                if any(matches(name, alias) for alias in self.models[candidate].aliases):
                    return candidate
        raise RequestError(
            f"The model {name[:200]!r} is not served. Choose one of: {', '.join(self.models)}.",
            status=404,
            param="model",
            code="model_not_found",
        )


class ConfigWatcher:
    """Applies edits to models.yaml and to the list of pulled models. Thread-safe."""

    def __init__(self, config: Config) -> None:
        self._config, self._lock = config, threading.Lock()
        self._version = config.origin and config.origin.version

    def get_config(self) -> Config:
        with self._lock:
            origin = self._config.origin
            if origin and (version := _read_version(origin.path)) != self._version:
                self._version = version
                try:
                    self._config = load_config(origin.path, origin.model)
                    log.info("The model list was reloaded: %s.", ", ".join(self._config.models))
                except Exception as error:  # no edit may stop a running server
                    log.error("%s The last valid model list stays in force.", error)
            return self._config


def get_resource_path(name: str) -> Path:
    """A wheel holds these files inside the package, and a checkout beside it."""
    package = Path(__file__).parent
    return package / name if (package / name).exists() else package.parent / name


def get_user_config_path() -> Path:
    """On macOS too: its own location is the data directory, which Time Machine skips."""
    return Unix("omlx-lite").user_config_path / "models.yaml"


def find_config_file(path: Path | None) -> Path | None:
    """Return the user's own file, given --config."""
    if path:
        return path.expanduser()
    return next((p for p in (Path("models.yaml"), get_user_config_path()) if p.is_file()), None)


def load_config(path: Path | None, model: str | None, includes_bundled: bool = False) -> Config:
    """Return the models to serve, given --config and MODEL."""
    path = find_config_file(path)
    origin = _Origin(path, model, _read_version(path))
    bundled = _read_config_file(get_resource_path("models.yaml"))
    file = _read_config_file(path) if path else bundled
    default = file.default or _find_name(file.models, STARTER_SOURCE) or next(iter(file.models))
    known = file.models | {n: m for n, m in bundled.models.items() if n not in file.models}
    # No request may start a download that the user did not ask for.
    models = dict(known if includes_bundled else file.models if path else {})
    for source in read_pulled_sources():
        name = _find_name(known, source) or source
        models[name] = known[name] = _create_entry(known, source, source)
    if model:
        default = _parse_url(model)
        if default not in known and not Path(default).is_dir():
            default = next((n for n, m in known.items() if default in m.aliases), default)
    if default not in known:
        source = _resolve_source(default, Path())
        if not _HUB_ID.fullmatch(source) and not Path(source).is_dir():
            raise SetupError(
                f"{default!r} is not a directory, a hub id or a configured model. "
                f"Choose one of: {', '.join(known)}."
            )
        known[default] = _create_entry(known, source)
    return Config(default, models | {default: known[default]}, origin)


def read_pulled_sources() -> list[str]:
    try:
        return list(filter(_HUB_ID.fullmatch, _get_pulled_path().read_text().split()))
    except (OSError, ValueError):
        return []


def set_pulled(hub_id: str, is_pulled: bool) -> None:
    from filelock import FileLock

    path = _get_pulled_path()
    try:
        with FileLock(path.with_suffix(".lock")):
            others = [source for source in read_pulled_sources() if source != hub_id]
            # Replaced atomically, because a running server reads it.
            path.with_suffix(".new").write_text("\n".join([*others, *[hub_id] * is_pulled, ""]))
            path.with_suffix(".new").replace(path)
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}.") from error


def _get_pulled_path() -> Path:
    return get_user_config_path().with_name("pulled.txt")


def _read_version(path: Path | None) -> object:
    """Return a value that changes when the result of `load_config` may."""

    def read_identity(file: Path | None) -> object:
        with contextlib.suppress(OSError):
            return file and ((stat := file.stat()).st_ino, stat.st_size, stat.st_ctime_ns)
        return None

    return read_identity(find_config_file(path)), read_identity(_get_pulled_path())


def _create_entry(known: dict[str, ModelConfig], source: str, *aliases: str) -> ModelConfig:
    """`source` gets the settings of an entry that has it, and its last path part as an alias."""
    entry = known.get(_find_name(known, source) or "", ModelConfig(source=source))
    return entry.model_copy(update={"aliases": [*entry.aliases, *aliases, Path(source).name]})


def _find_name(models: dict[str, ModelConfig], source: str) -> str | None:
    return next((name for name, model in models.items() if model.source == source), None)


def _parse_url(text: str) -> str:
    """Return the hub id in a huggingface.co URL, or else `text`."""
    return match[1] if (match := _HUB_URL.fullmatch(text)) else text


def _resolve_source(source: str, base_directory: Path) -> str:
    source = _parse_url(source)
    directory = base_directory / Path(source).expanduser()
    is_hub_id = _HUB_ID.fullmatch(source) and not directory.exists()
    return source if is_hub_id else str(directory.resolve())


def _read_config_file(path: Path) -> _ConfigFile:
    classes_by_depth = {0: _ConfigFile, 2: ModelConfig, 3: _SamplingConfig}
    file, key_lines = read_yaml_file(path, _ConfigFile, classes_by_depth, _is_name)
    if file.default is not None and file.default not in file.models:
        raise SetupError(
            f"{path}, line {key_lines.get(('default',), 1)}: the default {file.default!r} is not "
            f"under models. Choose one of: {', '.join(file.models)}."
        )
    for name, model in file.models.items():
        model.source = _resolve_source(model.source, path.parent)
        if model.draft_model:
            model.draft_model = _resolve_source(model.draft_model, path.parent)
        if model.chat_template is not None:
            model.chat_template = _resolve_template(model.chat_template, path, key_lines, name)
    return file


def _is_name(key_path: tuple[str, ...]) -> bool:
    return key_path == ("default",) or key_path[2:] == ("aliases",)


def _resolve_template(template: str, path: Path, key_lines: KeyLines, model_name: str) -> str:
    builtins = {file.stem: file for file in sorted(get_resource_path("templates").glob("*.jinja"))}
    file = builtins.get(template, path.parent / Path(template).expanduser())
    if not file.is_file():
        raise SetupError(
            f"{path}, line {key_lines.get(('models', model_name, 'chat_template'), 1)}: there is "
            f"no template {template!r}. Name a file, or one of: {', '.join(builtins)}."
        )
    return str(file.resolve())
