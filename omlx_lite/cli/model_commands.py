"""The commands that manage models. Each imports what it needs, so that `--help` stays fast."""

from typing import Annotated

import typer

from omlx_lite.cli import options
from omlx_lite.settings import Settings

app = typer.Typer()

ModelName = Annotated[
    str, typer.Argument(help="A name from `list`, a hub id or a huggingface.co URL.")
]


@app.command("list")
def list_models(config: options.ConfigFile = None, memory: options.Memory = None) -> None:
    """Show each model's size, and the context that fits this machine."""
    from omlx_lite.cli.local_models import print_models

    print_models(config, options.parse_optional_size("memory", memory))


@app.command("pull")
def pull_model(
    model: ModelName, config: options.ConfigFile = None, memory: options.Memory = None
) -> None:
    """Download a model and its MTP head, and serve it by name."""
    from omlx_lite.cli import local_models

    local_models.pull_model(config, model, options.parse_optional_size("memory", memory))


@app.command("rm")
def remove_model(
    model: ModelName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    config: options.ConfigFile = None,
) -> None:
    """Delete a downloaded model from the Hugging Face cache."""
    from omlx_lite.cli import local_models

    local_models.remove_model(config, model, is_confirmed=yes)


@app.command("ps")
def list_active_models(
    host: options.Host = Settings.host,
    port: options.Port = Settings.port,
    api_key: options.ApiKey = None,
) -> None:
    """Show the models that the server has loaded, or is downloading or loading."""
    from omlx_lite.cli.server_models import ServerAddress, print_active_models

    print_active_models(ServerAddress(host, port, api_key))


@app.command("unload")
def unload_models(
    model: Annotated[str | None, typer.Argument(help="Default: every model.")] = None,
    host: options.Host = Settings.host,
    port: options.Port = Settings.port,
    api_key: options.ApiKey = None,
) -> None:
    """Free the memory that a model's weights take in the server."""
    from omlx_lite.cli.server_models import ServerAddress, request_unload

    request_unload(ServerAddress(host, port, api_key), model)
