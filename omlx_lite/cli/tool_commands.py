"""The commands that run a client, a service or a benchmark."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from omlx_lite.cli import options
from omlx_lite.cli.options import create_option, parse_option
from omlx_lite.cli.service import commands as service_commands
from omlx_lite.settings import Settings
from omlx_lite.units import parse_duration

app = typer.Typer()
app.add_typer(service_commands.app, name="service")

ClientModel = Annotated[str | None, create_option("model", "Default: the server's own.")]


class AgentName(StrEnum):
    claude = "claude"
    codex = "codex"
    opencode = "opencode"
    qwen_code = "qwen-code"
    pi = "pi"


class ClientName(StrEnum):
    claude = "claude"
    codex = "codex"
    opencode = "opencode"
    qwen_code = "qwen-code"
    pi = "pi"
    open_webui = "open-webui"


@app.command("launch")
def launch_client(
    client: AgentName,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="The client's own arguments.")
    ] = None,
    model: ClientModel = None,
    config: options.ConfigFile = None,
    host: options.Host = Settings.host,
    port: options.Port = Settings.port,
    api_key: options.ApiKey = None,
) -> None:
    """Run a coding agent on this server, and start the server if need be."""
    from omlx_lite.cli.launch import launch_agent

    raise typer.Exit(launch_agent(client, arguments or [], model, config, host, port, api_key))


@app.command("connect")
def print_client_settings(
    client: ClientName,
    model: ClientModel = None,
    config: options.ConfigFile = None,
    host: options.Host = Settings.host,
    port: options.Port = Settings.port,
    api_key: options.ApiKey = None,
) -> None:
    """Print the settings that point a client at this server. Changes no file."""
    from omlx_lite.cli.clients import find_endpoint, format_instructions

    print(format_instructions(client, find_endpoint(host, port, api_key, config, model)))


@app.command("bench")
def print_benchmark(
    model: options.Model = None,
    config: options.ConfigFile = None,
    memory: options.Memory = None,
    is_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    time_limit: Annotated[
        str, typer.Option(metavar="TIME", help="The workloads are sized to fit it.")
    ] = "4m",
    runs: Annotated[int, typer.Option(min=1, help="Runs of each row, if time allows.")] = 3,
) -> None:
    """Measure the cache settings, on against off, and prefill and decode speed."""
    from omlx_lite.cli.bench.report import format_report
    from omlx_lite.cli.bench.runner import run_benchmark
    from omlx_lite.config import load_config

    seconds = parse_option(parse_duration, "time-limit", time_limit)
    memory_bytes = options.parse_optional_size("memory", memory)
    results = run_benchmark(load_config(config, model), memory_bytes, seconds, runs)
    print(json.dumps(results, indent=2) if is_json else format_report(results))
