"""launchd and systemd behind one interface: the service's file, and its control."""

import os
import plistlib
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_config_path

from omlx_lite.errors import SetupError, summarize_error

if TYPE_CHECKING:
    from omlx_lite.cli.service.definition import ServiceDefinition

STOP_TIMEOUT_SECONDS = 30  # for the server to write its cache
STATUS_VARIABLE = "OMLX_LITE_SETUP_ERROR_STATUS"


class Launchd:
    LABEL = "local.omlx-lite"

    def __init__(self) -> None:
        self.path = Path.home() / f"Library/LaunchAgents/{self.LABEL}.plist"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{self.LABEL}"

    def format_file(self, definition: "ServiceDefinition", log_path: Path) -> bytes:
        return plistlib.dumps(
            {
                "Label": self.LABEL,
                "ProgramArguments": definition.command,
                # KeepAlive tells only zero from non-zero, so a set-up error must exit with zero.
                "EnvironmentVariables": definition.environment | {STATUS_VARIABLE: "0"},
                "KeepAlive": {"SuccessfulExit": False},
                "RunAtLoad": True,
                "ProcessType": "Interactive",  # not throttled
                "ExitTimeOut": STOP_TIMEOUT_SECONDS,
                "StandardOutPath": str(log_path),
                "StandardErrorPath": str(log_path),
            }
        )

    def enable_service(self) -> None:
        _run_command("launchctl", "enable", self._target)

    def disable_service(self) -> None:
        """launchd needs only the file to be removed."""

    def start_service(self) -> None:
        if self._describe_service() is None:
            _run_command("launchctl", "bootstrap", self._domain, str(self.path))
        else:
            _run_command("launchctl", "kickstart", self._target)

    def stop_service(self) -> None:
        if self._describe_service() is None:
            return
        # `bootout` can return, even with an error, while the server is still writing its cache.
        subprocess.run(["launchctl", "bootout", self._target], capture_output=True)
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS + 5
        while self._describe_service() is not None:
            if time.monotonic() > deadline:
                raise SetupError(f"`launchctl bootout {self._target}` did not stop the service.")
            time.sleep(0.1)

    def find_process_id(self) -> int | None:
        match = re.search(r"^\s*pid = (\d+)$", self._describe_service() or "", re.MULTILINE)
        return int(match[1]) if match else None

    def _describe_service(self) -> str | None:
        """Return None if it is not loaded."""
        result = subprocess.run(["launchctl", "print", self._target], capture_output=True)
        return None if result.returncode else result.stdout.decode(errors="replace")


class Systemd:
    UNIT = "omlx-lite.service"

    def __init__(self) -> None:
        self.path = user_config_path("systemd") / "user" / self.UNIT

    def format_file(self, definition: "ServiceDefinition", log_path: Path) -> bytes:
        executable, *arguments = definition.command
        environment = definition.environment | {STATUS_VARIABLE: str(os.EX_CONFIG)}
        lines = [
            "[Unit]",
            "Description=omlx-lite",
            "StartLimitIntervalSec=600",
            "StartLimitBurst=10",
            "\n[Service]",
            # The prefix ":" turns off the expansion of $VARIABLES.
            f"ExecStart={' '.join(map(_quote_word, [f':{executable}', *arguments]))}",
            *(f"Environment={_quote_word(f'{k}={v}')}" for k, v in environment.items()),
            "WorkingDirectory=/",  # as under launchd, so that ~/models.yaml is not read
            "Restart=on-failure",
            "RestartSec=5",
            f"RestartPreventExitStatus={os.EX_CONFIG}",
            f"TimeoutStopSec={STOP_TIMEOUT_SECONDS}",
            f"StandardOutput=append:{str(log_path).replace('%', '%%')}",
            "\n[Install]",
            "WantedBy=default.target\n",
        ]
        return "\n".join(lines).encode()

    def enable_service(self) -> None:
        self._run_systemctl("enable")  # which also reloads the unit's file

    def disable_service(self) -> None:
        self._run_systemctl("disable")

    def start_service(self) -> None:
        # The start limit counts manual starts too. This fails if the unit is not in memory.
        subprocess.run(["systemctl", "--user", "reset-failed", self.UNIT], capture_output=True)
        self._run_systemctl("start")

    def stop_service(self) -> None:
        self._run_systemctl("stop")

    def find_process_id(self) -> int | None:
        return int(self._run_systemctl("show", "--property=MainPID", "--value")) or None

    def _run_systemctl(self, *arguments: str) -> str:
        return _run_command("systemctl", "--user", *arguments, self.UNIT)


def find_manager() -> Launchd | Systemd:
    if shutil.which("launchctl"):
        return Launchd()
    if shutil.which("systemctl"):
        return Systemd()
    raise SetupError("Neither launchctl nor systemctl is on PATH. Use `omlx-lite serve`.")


def _quote_word(text: str) -> str:
    """Quote printable text as systemd.syntax(7) describes, with specifiers escaped."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%") + '"'


def _run_command(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = summarize_error(OSError(result.stderr or f"exit status {result.returncode}"))
        raise SetupError(f"`{shlex.join(command)}` failed: {cause}.")
    return result.stdout
