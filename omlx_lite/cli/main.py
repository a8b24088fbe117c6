"""The commands and their options."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from omlx_lite.cli import model_commands, options, tool_commands
from omlx_lite.cli.options import (
    create_option,
    parse_option,
    parse_optional_size,
    resolve_data_directory,
)
from omlx_lite.errors import SetupError
from omlx_lite.settings import LOG_LEVELS, Settings
from omlx_lite.units import parse_duration, parse_size

app = typer.Typer(
    help="Serve Qwen on MLX, with a prefix cache that knows about reasoning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 110},
    rich_markup_mode=None,  # importing rich would double the time that --help takes
)
cache_app = typer.Typer(help="Show or erase what is stored on disk.", no_args_is_help=True)
app.add_typer(model_commands.app)
app.add_typer(tool_commands.app)
app.add_typer(cache_app, name="cache")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"omlx-lite {version('omlx-lite')}")
        raise typer.Exit


@app.callback()
def accept_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


@app.command("serve")
def serve_models(
    model: options.Model = None,
    config: options.ConfigFile = None,
    host: options.Host = Settings.host,
    port: options.Port = Settings.port,
    api_key: options.ApiKey = None,
    data_dir: options.DataDirectory = None,
    memory: options.Memory = None,
    ram_cache: Annotated[
        str | None,
        create_option("ram-cache", "0 turns it off. Default: a third of --memory.", "SIZE"),
    ] = None,
    disk_cache: Annotated[str, create_option("disk-cache", "0 turns it off.", "SIZE")] = "20GB",
    wired_limit: Annotated[
        str | None,
        create_option(
            "wired-limit", "Memory that macOS may not page out. Default: the weights.", "SIZE"
        ),
    ] = None,
    reasoning_ttl: Annotated[
        str, create_option("reasoning-ttl", "How long an unused turn stays recorded.", "TIME")
    ] = "24h",
    unload_after: Annotated[
        str,
        create_option(
            "unload-after", "Unload a model that is idle for this long; 0 never does.", "TIME"
        ),
    ] = "1h",
    max_queue: Annotated[
        int, create_option("max-queue", "Concurrent requests, beyond which the status is 429.")
    ] = Settings.max_queue,
    allow_host: Annotated[
        list[str] | None,
        create_option("allow-host", "Another host name that clients may use.", "NAME"),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        create_option("allow-origin", "A web origin that may call the server.", "URL"),
    ] = None,
    log_level: Annotated[
        str, create_option("log-level", f"One of {', '.join(LOG_LEVELS)}.", "LEVEL")
    ] = Settings.log_level,
) -> None:
    """Run the server."""
    from omlx_lite.config import load_config

    settings = Settings(
        data_dir=resolve_data_directory(data_dir),
        host=host,
        port=port,
        api_key=api_key,
        allow_hosts=tuple(name.lower() for name in allow_host or ()),
        allow_origins=tuple(origin.rstrip("/").lower() for origin in allow_origin or ()),
        memory=parse_optional_size("memory", memory),
        ram_cache=parse_optional_size("ram-cache", ram_cache),
        disk_cache=parse_option(parse_size, "disk-cache", disk_cache),
        wired_limit=parse_optional_size("wired-limit", wired_limit),
        reasoning_ttl=parse_option(parse_duration, "reasoning-ttl", reasoning_ttl),
        unload_after=parse_option(parse_duration, "unload-after", unload_after),
        max_queue=max_queue,
        log_level=log_level.lower(),
    )
    model_config = load_config(config, model)
    from omlx_lite.cli.server import run_server

    run_server(settings, model_config)


@app.command("doctor")
def check_model(
    model: options.Model = None, config: options.ConfigFile = None, memory: options.Memory = None
) -> None:
    """Check on this machine that the cache and batching leave a model's logits unchanged."""
    from omlx_lite.cli.doctor import print_report
    from omlx_lite.config import load_config

    memory_bytes = parse_optional_size("memory", memory)
    raise typer.Exit(0 if print_report(load_config(config, model), memory_bytes) else 1)


@cache_app.command("info")
def print_cache_info(data_dir: options.DataDirectory = None) -> None:
    """Show how much is stored, and where."""
    from omlx_lite.storage.data_directory import describe_data_directory

    print(describe_data_directory(resolve_data_directory(data_dir)))


@cache_app.command("clear")
def clear_cache(data_dir: options.DataDirectory = None) -> None:
    """Erase the disk cache and the reasoning store."""
    from omlx_lite.storage.data_directory import erase_data_directory

    erase_data_directory(directory := resolve_data_directory(data_dir))
    print(f"Erased the disk cache and the reasoning store in {directory}")


def _minimize_start_time() -> None:
    """Imports are nearly all of a short command's time, and create no garbage worth collecting."""
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"  # finding them reads every package
    gc.disable()
    atexit.register(gc.freeze)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that torch is absent
    if sys.argv[1:2] in (["list"], ["ps"]):
        _minimize_start_time()
    try:
        app()
    except SetupError as error:
        print(f"omlx-lite: {error}", file=sys.stderr)
        # A service manager sets this to the status that it does not restart.
        status = os.environ.get("OMLX_LITE_SETUP_ERROR_STATUS", "")
        sys.exit(int(status) if status.isdecimal() else 1)
