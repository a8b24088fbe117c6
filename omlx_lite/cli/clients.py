"""Each client's settings for this server: `connect` prints them, and `launch` applies them."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import httpx
import tomlkit

from omlx_lite.cli.http_client import is_listening, open_client, read_response
from omlx_lite.cli.local_models import estimate_default_budget
from omlx_lite.config import load_config
from omlx_lite.errors import SetupError
from omlx_lite.serving.model_catalog import summarize_model
from omlx_lite.settings import format_local_url
from omlx_lite.types import Json

API_KEY_VARIABLE = "OMLX_LITE_API_KEY"


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str
    model: str
    max_model_len: int
    input_modalities: list[str]

    @classmethod
    def from_entry(cls, url: str, api_key: str | None, entry: Json) -> "Endpoint":
        """`entry` is a row of /v1/models."""
        name, max_model_len = entry["id"], entry.get("max_model_len")
        if not max_model_len:
            raise SetupError(
                f"{name} is not downloaded, or does not fit in memory, so its context length is "
                "unknown. See `omlx-lite list`."
            )
        modalities = entry.get("input_modalities") or ["text"]
        return cls(url, api_key or "unused", name, max_model_len, modalities)

    @property
    def max_output_tokens(self) -> int:
        return min(32768, self.max_model_len // 4)


@dataclass(frozen=True)
class ClientSettings:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    config_path: str = ""  # the user's file, in which `config` belongs
    config: Json = field(default_factory=dict)
    note: str = ""


def find_endpoint(
    host: str, port: int, api_key: str | None, config_path: Path | None, model: str | None
) -> Endpoint:
    """Ask the running server, which knows how much context fits. Without one, estimate it."""
    url = format_local_url(host, port)
    with open_client(url, api_key) as client:
        if is_listening(client):
            return Endpoint.from_entry(url, api_key, fetch_model_entry(client, model))
    config = load_config(config_path, model)
    summary = summarize_model(config.models[config.default], estimate_default_budget())
    entry = {
        "id": config.default,
        "max_model_len": summary.max_model_len,
        "input_modalities": ["text", "image"] if summary.takes_images else ["text"],
    }
    return Endpoint.from_entry(url, api_key, entry)


def fetch_model_entry(client: httpx.Client, model: str | None) -> Json:
    """Return the row of /v1/models for `model`, or for the server's default."""
    response = client.get(f"/v1/models/{quote(model)}" if model else "/v1/models")
    entry: Json = read_response(response) if model else read_response(response)["data"][0]
    if (task := entry.get("task", "generate")) != "generate":
        raise SetupError(f"The task of {entry['id']} is {task}. Choose a chat model with --model.")
    return entry


def format_instructions(client: str, endpoint: Endpoint) -> str:
    settings, sections = SETTINGS_FACTORIES[client](endpoint), []
    if path := settings.config_path:
        is_toml = path.endswith(".toml")
        text = tomlkit.dumps(settings.config) if is_toml else json.dumps(settings.config, indent=2)
        sections.append(f"# In {path}:\n{text.strip()}")
    exports = [
        f"export {name}={shlex.quote(value)}" for name, value in settings.environment.items()
    ]
    sections += [
        "\n".join(["# In a shell:", *exports, shlex.join(settings.command)]),
        settings.note,
    ]
    return "\n\n".join(filter(None, sections))


def _configure_claude(endpoint: Endpoint) -> ClientSettings:
    environment = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.api_key,
        "ANTHROPIC_API_KEY": "",  # a key for Anthropic must not be sent here
        "ANTHROPIC_MODEL": endpoint.model,
        **{
            f"ANTHROPIC_DEFAULT_{tier}_MODEL": endpoint.model
            for tier in ("OPUS", "SONNET", "HAIKU")
        },
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.max_model_len),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
    }
    return ClientSettings(["claude"], environment)


def _configure_codex(endpoint: Endpoint) -> ClientSettings:
    provider = {
        "name": "omlx-lite",
        "base_url": f"{endpoint.url}/v1",
        "wire_api": "responses",
        "env_key": API_KEY_VARIABLE,
    }
    config = {
        "model": endpoint.model,
        "model_provider": "omlx-lite",
        "model_context_window": endpoint.max_model_len,
        "model_providers": {"omlx-lite": provider},
    }
    environment = {API_KEY_VARIABLE: endpoint.api_key}
    return ClientSettings(["codex"], environment, "~/.codex/config.toml", config)


def _configure_opencode(endpoint: Endpoint) -> ClientSettings:
    model = {
        "reasoning": True,
        "modalities": {"input": endpoint.input_modalities, "output": ["text"]},
        "limit": {"context": endpoint.max_model_len, "output": endpoint.max_output_tokens},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "env": [API_KEY_VARIABLE],  # opencode would expand {braces} in a literal key
        "options": {"baseURL": f"{endpoint.url}/v1"},
        "models": {endpoint.model: model},
    }
    name = f"omlx-lite/{endpoint.model}"
    config = {"model": name, "small_model": name, "provider": {"omlx-lite": provider}}
    environment = {API_KEY_VARIABLE: endpoint.api_key}
    return ClientSettings(["opencode"], environment, "~/.config/opencode/opencode.json", config)


def _configure_qwen_code(endpoint: Endpoint) -> ClientSettings:
    generation_config = {
        "contextWindowSize": endpoint.max_model_len,
        "modalities": {"image": "image" in endpoint.input_modalities},
    }
    config = {
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": endpoint.model, "generationConfig": generation_config},
    }
    environment = {
        "OPENAI_BASE_URL": f"{endpoint.url}/v1",
        "OPENAI_API_KEY": endpoint.api_key,
        "OPENAI_MODEL": endpoint.model,
    }
    return ClientSettings(["qwen"], environment, "~/.qwen/settings.json", config)


def _configure_pi(endpoint: Endpoint) -> ClientSettings:
    model = {
        "id": endpoint.model,
        "name": endpoint.model,
        "reasoning": True,
        "input": endpoint.input_modalities,
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        "contextWindow": endpoint.max_model_len,
        "maxTokens": endpoint.max_output_tokens,
    }
    provider = {
        "baseUrl": f"{endpoint.url}/v1",
        "api": "openai-completions",
        "apiKey": f"${API_KEY_VARIABLE}",  # pi would run a literal key that starts with "!"
        "models": [model],
    }
    command = ["pi", "--provider", "omlx-lite", "--model", endpoint.model]
    config = {"providers": {"omlx-lite": provider}}
    environment = {API_KEY_VARIABLE: endpoint.api_key}
    return ClientSettings(command, environment, "~/.pi/agent/models.json", config)


def _configure_open_webui(endpoint: Endpoint) -> ClientSettings:
    environment = {"OPENAI_API_BASE_URL": f"{endpoint.url}/v1", "OPENAI_API_KEY": endpoint.api_key}
    note = (
        "# After its first start, set the same URL and key under Admin Settings, Connections.\n"
        f"# Choose the model {endpoint.model}. Its context is {endpoint.max_model_len} tokens."
    )
    return ClientSettings(["open-webui", "serve"], environment, note=note)


SETTINGS_FACTORIES = {
    "claude": _configure_claude,
    "codex": _configure_codex,
    "opencode": _configure_opencode,
    "qwen-code": _configure_qwen_code,
    "pi": _configure_pi,
    "open-webui": _configure_open_webui,
}
