"""How each coding agent takes its settings for one run, with the user's own files unchanged."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import tomlkit

from omlx_lite.cli.clients import ClientSettings


@dataclass(frozen=True)
class Agent:
    executable: str
    npm_package: str
    # Moves the config into the command or the environment. It may write in the private directory.
    apply_settings: Callable[[ClientSettings, Path], ClientSettings]


def _apply_claude(settings: ClientSettings, directory: Path) -> ClientSettings:
    """`env` in the user's settings.json outranks the environment, but not --settings."""
    other_providers = {f"CLAUDE_CODE_USE_{name}": "" for name in ("BEDROCK", "VERTEX", "FOUNDRY")}
    path = directory / "settings.json"
    path.write_text(json.dumps({"env": settings.environment | other_providers}))
    return replace(settings, command=[*settings.command, "--settings", str(path)])


def _apply_codex(settings: ClientSettings, directory: Path) -> ClientSettings:
    table = tomlkit.inline_table()  # its nested tables are inline too
    table.update(settings.config)
    options = [f"--config={key}={tomlkit.item(table[key]).as_string()}" for key in table]
    return replace(settings, command=[*settings.command, *options])


def _apply_opencode(settings: ClientSettings, directory: Path) -> ClientSettings:
    variables = {"OPENCODE_CONFIG_CONTENT": json.dumps(settings.config)}
    return replace(settings, environment=settings.environment | variables)


def _apply_qwen_code(settings: ClientSettings, directory: Path) -> ClientSettings:
    path = directory / "settings.json"
    path.write_text(json.dumps(settings.config))
    variables = {"QWEN_CODE_SYSTEM_SETTINGS_PATH": str(path)}
    return replace(settings, environment=settings.environment | variables)


def _apply_pi(settings: ClientSettings, directory: Path) -> ClientSettings:
    """Unlike a private agent directory, an extension keeps the user's history and skills."""
    ((name, provider),) = settings.config["providers"].items()
    path = directory / "omlx-lite.js"
    arguments = f"{json.dumps(name)}, {json.dumps(provider)}"
    path.write_text(f"export default (pi) => pi.registerProvider({arguments});\n")
    return replace(settings, command=[*settings.command, "--extension", str(path)])


AGENTS = {
    "claude": Agent("claude", "@anthropic-ai/claude-code", _apply_claude),
    "codex": Agent("codex", "@openai/codex", _apply_codex),
    "opencode": Agent("opencode", "opencode-ai", _apply_opencode),
    "qwen-code": Agent("qwen", "@qwen-code/qwen-code", _apply_qwen_code),
    "pi": Agent("pi", "@earendil-works/pi-coding-agent", _apply_pi),
}
