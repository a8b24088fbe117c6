"""The subcommands of `omlx-lite service`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from platformdirs import user_log_path

from omlx_lite.cli.service.managers import Launchd, Systemd, find_manager
from omlx_lite.errors import SetupError

NOT_RUNNING_STATUS = 3  # as `systemctl status` returns

app = typer.Typer(help="Run the server in the background, from each login.", no_args_is_help=True)


@app.command("install", context_settings={"ignore_unknown_options": True})
def install_service(
    context: typer.Context,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL] [-- OPTIONS]", help="As for `omlx-lite serve`."),
    ] = None,
) -> None:
    """Install the service, or replace it, and start it."""
    from omlx_lite.cli.service.definition import ServiceDefinition

    definition = ServiceDefinition.from_options(_parse_serve_options(context, arguments or []))
    manager = find_manager()
    if manager.path.exists():
        manager.stop_service()
    _write_private_file(manager.path, manager.format_file(definition, _get_log_path()))
    try:
        manager.enable_service()
    except SetupError:
        manager.path.unlink()
        raise
    print(f"Installed {manager.path}")
    start_service()


@app.command("uninstall")
def uninstall_service() -> None:
    """Stop the service and remove it. Models, the cache and the log stay."""
    manager = _find_installed_manager()
    manager.stop_service()
    manager.disable_service()
    manager.path.unlink()
    print(f"Removed {manager.path}")


@app.command("start")
def start_service() -> None:
    """Start the service."""
    manager = _find_installed_manager()
    _get_log_path().parent.mkdir(parents=True, exist_ok=True)
    _get_log_path().touch(0o600)
    manager.start_service()
    print("Started the service. `omlx-lite service status` shows whether it is running.")


@app.command("stop")
def stop_service() -> None:
    """Stop the service until `start` or the next login."""
    _find_installed_manager().stop_service()
    print("Stopped the service.")


@app.command("restart")
def restart_service() -> None:
    """Stop the service and start it."""
    stop_service()
    start_service()


@app.command("status")
def print_status() -> None:
    """Show whether the service is running. If it is not, the exit status is 3."""
    manager, log_path = find_manager(), _get_log_path()
    if not manager.path.exists():
        print("The service is not installed. Run `omlx-lite service install`.")
        raise typer.Exit(NOT_RUNNING_STATUS)
    process_id = manager.find_process_id()
    print(f"State:    {f'running, as process {process_id}' if process_id else 'stopped'}")
    print(f"File:     {manager.path}\nLog:      {log_path}")
    if log_path.exists() and (lines := log_path.read_bytes().strip().rsplit(b"\n", 1))[-1]:
        print(f"Last log: {lines[-1].decode(errors='replace')}")
    raise typer.Exit(0 if process_id else NOT_RUNNING_STATUS)


@app.command("logs")
def print_logs(
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="The line count.")] = 50,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for new lines.")] = False,
) -> None:
    """Print the end of the service's log."""
    if not (log_path := _get_log_path()).exists():
        raise SetupError(f"{log_path} does not exist. Run `omlx-lite service install`.")
    os.execvp("tail", ["tail", "-n", str(lines), *(["-F"] if follow else []), str(log_path)])


def _parse_serve_options(context: typer.Context, arguments: list[str]) -> dict[str, Any]:
    """Use the parser of `serve`, so that a mistake is reported now and variables are included."""
    root: Any = context.find_root()
    parsed = root.command.commands["serve"].make_context("serve", arguments, parent=root)
    return {
        name: value
        for name, value in parsed.params.items()
        if parsed.get_parameter_source(name).name != "DEFAULT"
    }


def _find_installed_manager() -> Launchd | Systemd:
    if not (manager := find_manager()).path.exists():
        raise SetupError("The service is not installed. Run `omlx-lite service install`.")
    return manager


def _get_log_path() -> Path:
    return user_log_path("omlx-lite") / "service.log"


def _write_private_file(path: Path, content: bytes) -> None:
    """The file can hold an API key, so it is never readable by others."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.touch(0o600)
        path.write_bytes(content)
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}.") from error
