"""Running `omlx-lite` in a scratch home directory, where PATH holds only a test's executables."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from omlx_lite.cli.main import main


class ScratchHome:
    def __init__(self, directory):
        self.directory, self.bin_directory = directory, directory / "bin"
        self.bin_directory.mkdir(parents=True)
        self.environment = {
            "HOME": str(directory),
            "PATH": str(self.bin_directory),
            "PYTHONPATH": str(Path(__file__).parent.parent),
            "HF_HUB_OFFLINE": "1",
            "OPENBLAS_NUM_THREADS": os.environ["OPENBLAS_NUM_THREADS"],
        }

    def write_executable(self, name, python_source):
        path = self.bin_directory / name
        path.write_text(f"#!{sys.executable} -S\n{python_source}")
        path.chmod(0o755)

    def start_cli(self, *arguments, **variables):
        """The command leads a process group, as it does in a shell."""
        return subprocess.Popen(
            [sys.executable, "-m", "omlx_lite", *map(str, arguments)],
            cwd=self.directory,
            env=self.environment | variables,
            process_group=0,
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )

    def call_main(self, *arguments, **variables):
        """Like `run_cli`, but in this process, which is faster."""
        stdout, stderr = io.StringIO(), io.StringIO()
        with (
            mock.patch.dict(os.environ, self.environment | variables, clear=True),
            mock.patch("sys.argv", ["omlx-lite", *map(str, arguments)]),
            contextlib.chdir(self.directory),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            pytest.raises(SystemExit) as exc_info,
        ):
            main()
        status = exc_info.value.code
        return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())

    def run_cli(self, *arguments, **variables):
        process = self.start_cli(*arguments, **variables)
        stdout, stderr = process.communicate(timeout=240)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
