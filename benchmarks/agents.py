"""Run real clients in a tool loop with the server. Agents start through `omlx-lite launch`.

Agents execute commands and send telemetry, so loopback must be the only network interface.
"""

import json
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from PIL import Image

from benchmarks import report
from benchmarks.conversation import wait_until_idle
from benchmarks.launch import find_free_port, launch_omlx_lite
from benchmarks.recording_proxy import launch_recording_proxy
from benchmarks.report import Json
from benchmarks.standin import TOOL_MARKER, StandinConfig, build_standin

TOOLS_DIRECTORY = Path(__file__).parent.parent / ".tools"
LIBRARY_COMMAND = f"{TOOLS_DIRECTORY}/clients/bin/python {Path(__file__).with_name('libraries.py')}"
AI_SDK_COMMAND = f"node {Path(__file__).with_name('ai_sdk.mjs')}"
PROMPTS = ("Read the notes twice. USETOOL USETOOL", "Now read them once more. USETOOL")
NOTES_CONTENT = "The heron nests in March."
API_KEY = '!$HOME{env:HOME}"\\key'
IMAGE_SIZE, IMAGE_TOKENS = (640, 480), 300  # a token covers 32x32 pixels
SYSTEM_PROMPT_LENGTH = 30_000  # characters for the AI SDK, about the size of opencode's prompt
OFFLINE_ENV_VARS = [
    *("DO_NOT_TRACK", "PI_OFFLINE", "PI_SKIP_VERSION_CHECK"),
    *(f"OPENCODE_DISABLE_{name}" for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")),
]


@dataclass(frozen=True)
class Scenario:
    """A client and one tool, because the stand-in model can emit only one call."""

    client: str  # an agent's name in `omlx-lite launch`, or a library's shell command
    tool_name: str
    tool_arguments: Json  # WORKDIR is replaced by the working directory
    expected_substrings: tuple[str, ...] = (NOTES_CONTENT,)  # of the client's requests
    prompts: tuple[str, ...] = PROMPTS
    min_result_tokens: int = 0  # uncached tokens in the prompt that has the first tool result
    min_hit_rate: float = 99.0  # lower where the new messages exceed 1% of a short prompt
    has_image: bool = False


def create_image_scenario(client: str, tool_name: str, argument: str, substring: str) -> Scenario:
    return Scenario(
        client,
        tool_name,
        {argument: "WORKDIR/image.png"},
        (substring,),
        prompts=("Look at the image. USETOOL", "Describe it."),
        min_result_tokens=IMAGE_TOKENS,
        has_image=True,
    )


AGENT_ARGUMENTS = {  # to start a conversation, and to resume it
    "claude": ("-p", "-c -p"),
    "codex": ("exec --skip-git-repo-check", "exec --skip-git-repo-check resume --last"),
    "opencode": ("run", "run -c"),
    "qwen-code": ("-p", "-c -p"),
    "pi": ("-p", "-c -p"),
}
# Each selects a model that the server does not have, so `launch` must outrank it.
USER_CONFIGS = {
    ".claude/settings.json": '{"model": "other", "env": {"ANTHROPIC_MODEL": "other"}}',
    ".codex/config.toml": 'model = "other"\n',
    ".config/opencode/opencode.json": (
        '{"$schema": "https://opencode.ai/config.json", "model": "omlx-lite/other"}'
    ),
    ".qwen/settings.json": '{"$version": 4, "model": {"name": "other"}}',
    ".pi/agent/settings.json": '{"defaultModel": "other"}',
}
READ_NOTES = ("read_file", {"path": "notes.txt"})
AI_SDK_SUBSTRINGS = (NOTES_CONTENT, '"type":"item_reference"')
SCENARIOS = {
    "claude-tool-search": Scenario(
        "claude",
        "ToolSearch",
        {"query": "select:TaskStop", "max_results": 1},
        ('"type":"tool_reference","tool_name":"TaskStop"', '"defer_loading":true'),
        prompts=("Load the tool. USETOOL", "Describe it.", "Give an example.", "Give another."),
        min_result_tokens=150,  # the tool's definition; a bare reference is under 50
    ),
    "claude-image": create_image_scenario(
        "claude", "Read", "file_path", '"content":[{"type":"image"'
    ),
    "codex": Scenario("codex", "exec_command", {"cmd": "cat notes.txt"}),
    "codex-image": create_image_scenario(
        "codex", "view_image", "path", '"output":[{"type":"input_image"'
    ),
    "opencode": Scenario("opencode", "read", {"filePath": "WORKDIR/notes.txt"}),
    "qwen-code": Scenario("qwen-code", "read_file", {"file_path": "WORKDIR/notes.txt"}),
    "pi": Scenario("pi", "read", {"path": "notes.txt"}, min_hit_rate=98),
    "opencode-image": create_image_scenario("opencode", "read", "filePath", '"image_url"'),
    "qwen-code-image": create_image_scenario("qwen-code", "read_file", "file_path", '"image_url"'),
    "pi-image": create_image_scenario("pi", "read", "path", '"image_url"'),
    "ai-sdk-generate": Scenario(f"{AI_SDK_COMMAND} generateText", *READ_NOTES, AI_SDK_SUBSTRINGS),
    "ai-sdk-stream": Scenario(f"{AI_SDK_COMMAND} streamText", *READ_NOTES, AI_SDK_SUBSTRINGS),
    **{
        name: Scenario(f"{LIBRARY_COMMAND} {name}", *READ_NOTES, min_hit_rate=95)
        for name in ("langchain-openai", "pydantic-ai")
    },
}


def create_working_directory(directory: Path) -> None:
    directory.mkdir(parents=True)
    (directory / "notes.txt").write_text(NOTES_CONTENT)
    Image.linear_gradient("L").resize(IMAGE_SIZE).save(directory / "image.png")
    (directory / "system_prompt.txt").write_text("".join(topics.values())[:SYSTEM_PROMPT_LENGTH])


def write_user_configs(home_directory: Path) -> dict[Path, str]:
    configs = {home_directory / name: text for name, text in USER_CONFIGS.items()}
    for path, text in configs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return configs


def build_environment(home_directory: Path) -> dict[str, str]:
    # npm ran with --ignore-scripts, so opencode's and Claude Code's binaries are not in .bin.
    node_modules = TOOLS_DIRECTORY / "agents/node_modules"
    bin_directories = [
        *node_modules.glob("opencode-linux-*64/bin"),
        *node_modules.glob("@anthropic-ai/claude-code-linux-*64"),
        node_modules / ".bin",
    ]
    search_path = ":".join([*map(str, bin_directories), os.environ["PATH"]])
    env = {"HOME": str(home_directory), "PATH": search_path, "npm_config_offline": "true"}
    env["PYTHONPATH"] = str(TOOLS_DIRECTORY.parent)  # `launch` comes from this checkout
    return env | dict.fromkeys(OFFLINE_ENV_VARS, "1")


def list_commands(scenario: Scenario, port: int) -> list[list[str]]:
    """Return the commands that send the prompts. An agent restarts for each prompt."""
    if scenario.client not in AGENT_ARGUMENTS:
        return [[*shlex.split(scenario.client), f"http://127.0.0.1:{port}/v1", *scenario.prompts]]
    launch = [sys.executable, "-m", "omlx_lite", "launch", scenario.client, f"--port={port}", "--"]
    start_arguments, resume_arguments = AGENT_ARGUMENTS[scenario.client]
    return [
        [*launch, *(resume_arguments if index else start_arguments).split(), prompt]
        for index, prompt in enumerate(scenario.prompts)
    ]


def run_scenario(name: str, scenario: Scenario, temp_directory: Path) -> Json:
    home_directory, working_directory = temp_directory / "home", temp_directory / "work"
    create_working_directory(working_directory)
    user_configs = write_user_configs(home_directory)
    arguments = json.dumps(scenario.tool_arguments).replace("WORKDIR", str(working_directory))
    standin_config = StandinConfig(
        think=60, answer=20, tool=scenario.tool_name, arguments=arguments, vision=scenario.has_image
    )
    build_standin(temp_directory / "model", standin_config)
    config = {"models": {"qwen3.8-27b": {"source": "model"}}}
    (temp_directory / "models.yaml").write_text(json.dumps(config))
    # Libraries send a fixed key. An agent's has each character that some client would expand.
    api_key = API_KEY if scenario.client in AGENT_ARGUMENTS else "unused"
    env = build_environment(home_directory) | {"OMLX_LITE_API_KEY": api_key}
    port = find_free_port()
    with (
        launch_omlx_lite(temp_directory, "--api-key", api_key, port=port) as server,
        launch_recording_proxy(port) as proxy,
    ):
        server.client.headers["x-api-key"] = api_key
        for command in list_commands(scenario, proxy.port):
            subprocess.run(
                command, cwd=working_directory, env=env, input=b"", timeout=600, check=True
            )
            wait_until_idle(server.client)
        requests = server.client.get("/api/requests").json()["requests"][::-1]
    fields = ("protocol", "prompt_tokens", "cached_tokens", "finish", "replayed", "miss")
    report.print_table(name, [{key: request[key] for key in fields} for request in requests])
    if missing := [text for text in scenario.expected_substrings if not proxy.has_received(text)]:
        raise SystemExit(f"{name}: no request contained {missing}")
    if changed := [str(path) for path, text in user_configs.items() if path.read_text() != text]:
        raise SystemExit(f"{name}: the user's configuration was changed: {changed}")
    loop_requests = select_loop_requests(requests)
    if errors := list(find_loop_errors(scenario, loop_requests)):
        raise SystemExit(f"{name}: {'; '.join(errors)}")
    first_request, *follow_ups = loop_requests
    return {
        "scenario": name,
        "protocol": first_request["protocol"],
        "first prompt tokens": first_request["prompt_tokens"],
        "first result tokens": follow_ups[0]["prompt_tokens"] - follow_ups[0]["cached_tokens"],
        "follow-up hit rate, %": compute_hit_rate(select_cached_requests(scenario, loop_requests)),
        "tokens lost to misses": sum(r["miss"]["lost_tokens"] for r in follow_ups if r["miss"]),
        "auxiliary requests": len(requests) - len(loop_requests),
    }


def select_loop_requests(requests: list[Json]) -> list[Json]:
    """Drop auxiliary requests, such as title generation: they are shorter than the loop's first."""
    first_length = max(r["prompt_tokens"] for r in requests if not r["cached_tokens"])
    return [r for r in requests if r["prompt_tokens"] >= first_length]


def select_cached_requests(scenario: Scenario, requests: list[Json]) -> list[Json]:
    """Return the follow-up requests, except one that introduces an image, which is all new."""
    return requests[2 if scenario.has_image else 1 :]


def compute_hit_rate(requests: list[Json]) -> float:
    cached_tokens = sum(r["cached_tokens"] for r in requests)
    return 100 * cached_tokens / sum(r["prompt_tokens"] for r in requests)


def find_loop_errors(scenario: Scenario, requests: list[Json]) -> Iterator[str]:
    expected = [
        finish_reason
        for prompt in scenario.prompts
        for finish_reason in [*["tool_calls"] * prompt.count(TOOL_MARKER), "stop"]
    ]
    if (finish_reasons := [r["finish"] for r in requests]) != expected:
        yield f"expected finish reasons {expected}, got {finish_reasons}"
        return
    for index, (previous, request) in enumerate(pairwise(requests), 1):
        if request["miss"] or request["cached_tokens"] <= previous["prompt_tokens"]:
            yield f"request {index} did not reuse the previous prompt and output"
    hit_rate = compute_hit_rate(select_cached_requests(scenario, requests))
    if hit_rate < scenario.min_hit_rate:
        yield f"expected a hit rate of at least {scenario.min_hit_rate}%, got {hit_rate:.2f}%"
    result_tokens = requests[1]["prompt_tokens"] - requests[1]["cached_tokens"]
    if result_tokens < scenario.min_result_tokens:
        yield f"expected at least {scenario.min_result_tokens} result tokens, got {result_tokens}"


def main() -> None:
    options = report.parse_options(__doc__, SCENARIOS, has_model_option=False)
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        raise SystemExit(
            f"Expected only the loopback interface, found {interfaces}. "
            "Run `make check-clients`, which creates a network namespace."
        )
    with TemporaryDirectory() as temp_path:
        rows = [run_scenario(name, SCENARIOS[name], Path(temp_path, name)) for name in options.only]
    report.print_table("Follow-up requests", rows)
    report.save_results("agents", None, {"rows": rows})


if __name__ == "__main__":
    main()
