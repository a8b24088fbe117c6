"""`omlx-lite service`, with scripts in the place of launchctl, systemctl and tmutil."""

import configparser
import os
import plistlib
import shlex
import shutil
import subprocess

import pytest

from omlx_lite.storage.disk_cache import CACHE_DIRECTORY
from tests.executables import ScratchHome
from tests.harness import wait_until

API_KEY = "<k&y> \"%h\" $HOME \\n 'é'"
# Like the real managers, it refuses to load a loaded service, or to signal an unloaded one.
MANAGER_SOURCE = """
import os, sys
state = os.path.expanduser("~/running")
verb = next(word for word in sys.argv[1:] if word != "--user")
is_running = os.path.exists(state)
if verb in (["bootstrap"] if is_running else ["print", "bootout", "kickstart"]):
    sys.exit(f"{verb} failed")
if verb in ("bootstrap", "start"):
    with open(state, "a") as file:
        file.write("started")
elif verb in ("bootout", "stop") and is_running:
    os.remove(state)
elif verb == "print":
    print("service = {\\n\\tstate = running\\n\\tpid = 42\\n}")
elif verb == "show":
    print(42 * is_running)
"""


@pytest.fixture
def home(tmp_path):
    home = ScratchHome(tmp_path / 'a "b" %h $c')
    (home.directory / "models.yaml").write_text("models: {qwen: {source: ./qwen}}")
    (home.directory / "qwen").mkdir()
    return home


def install_service(home, manager, *arguments):
    """Return the path of the service's file."""
    home.write_executable(manager, MANAGER_SOURCE)
    process = home.call_main("service", "install", *arguments, HF_HOME="/hub", OMLX_LITE_PORT="0")
    assert process.returncode == 0, process.stderr
    (path,) = [*home.directory.rglob("*.plist"), *home.directory.rglob("*.service")]
    assert path.stat().st_mode & 0o777 == 0o600
    return path


def run_service(home, command, variables):
    """Run the command as a manager would: from the root directory, with the file's variables."""
    (home.directory / "models.yaml").write_text("models: []")
    process = subprocess.run(
        command, cwd="/", env=home.environment | variables, capture_output=True, text=True
    )
    assert f"{home.directory}/models.yaml" in process.stderr
    return process.returncode


def test_launchd_agent_is_not_restarted_after_a_setup_error(home):
    path = install_service(home, "launchctl", "qwen", "--", "--api-key", API_KEY)
    agent = plistlib.loads(path.read_bytes())
    command, variables = agent["ProgramArguments"], agent["EnvironmentVariables"]
    assert path.name == f"{agent['Label']}.plist" == "local.omlx-lite.plist"
    assert (variables["OMLX_LITE_API_KEY"], variables["HF_HOME"]) == (API_KEY, "/hub")
    assert command[-1] == "qwen" and "--port=0" in command and "api-key" not in str(command)
    assert agent["KeepAlive"] == {"SuccessfulExit": False}
    assert run_service(home, command, variables) == 0


def test_systemd_unit_is_not_restarted_after_a_setup_error(home):
    path = install_service(home, "systemctl", "./qwen")
    unit = configparser.ConfigParser(strict=False)  # which also reads %% as %
    unit.read(path)
    command = shlex.split(unit["Service"]["ExecStart"].replace(":", "", 1))
    assert command[-1] == str(home.directory / "qwen")
    variables = dict([shlex.split(unit["Service"]["Environment"])[0].split("=")])
    assert str(run_service(home, command, variables)) == unit["Service"]["RestartPreventExitStatus"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd's parser")
def test_systemd_reads_user_text_literally(home, tmp_path):
    options = ["--api-key", API_KEY, "--data-dir", "d", "--allow-host=x", "--allow-host=y"]
    path = install_service(home, "systemctl", "--", *options)
    command = ["systemd-analyze", "verify", "--user", shutil.copy(path, tmp_path)]
    variables = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path), "HOME": str(tmp_path)}
    verified = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert verified.returncode == 0 and path.name not in verified.stderr
    dump = subprocess.run(
        command, env=variables | {"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, text=True
    ).stdout
    assert f"Environment: OMLX_LITE_API_KEY={API_KEY}\n" in dump
    assert f"StandardOutputFileToAppend: {home.directory}/" in dump
    arguments = shlex.split(dump.split("Command Line:")[1].splitlines()[0].replace("\\$", "$"))
    assert {f"--data-dir={home.directory}/d", "--allow-host=x", "--allow-host=y"} < {*arguments}


@pytest.mark.parametrize("manager", ["launchctl", "systemctl"])
def test_service_lifecycle(home, manager):
    install_service(home, manager)
    path = install_service(home, manager)  # replaces the running service
    (log_path,) = home.directory.rglob("service.log")
    log_path.write_text("first\nlast\n")
    for verb, is_running in (("stop", False), ("restart", True), ("start", True)):
        assert home.call_main("service", verb).returncode == 0
        status = home.call_main("service", "status")
        assert status.returncode == (0 if is_running else 3)
        assert ("process 42" in status.stdout) == is_running and "last" in status.stdout
    (home.bin_directory / "tail").symlink_to(shutil.which("tail"))
    assert home.run_cli("service", "logs", "-n", 1).stdout == "last\n"
    assert home.call_main("service", "uninstall").returncode == 0
    assert not path.exists() and not (home.directory / "running").exists()
    assert "not installed" in home.call_main("service", "start").stderr


def test_failed_install_names_the_cause_and_leaves_no_file(home):
    home.write_executable("systemctl", "raise SystemExit('Failed to connect to bus')")
    cases = {
        "No such option": ["--", "--prot", 1],
        "'other' is not a directory": ["other"],
        "Set --api-key": ["--", "--host", "0.0.0.0"],
        "printable text": ["--", "--api-key", "a\nExecStartPre=b"],
        "Failed to connect to bus": [],
    }
    for expected_message, arguments in cases.items():
        process = home.call_main("service", "install", *arguments)
        assert process.returncode and expected_message in process.stderr, process.stderr
        assert not list(home.directory.rglob("*.service"))


@pytest.mark.parametrize("has_user_file", [False, True])
def test_time_machine_excludes_no_file_of_the_user(home, serve, monkeypatch, has_user_file):
    data_directory, record_path = home.directory / "data", home.directory / "arguments"
    data_directory.mkdir()
    if has_user_file:
        (data_directory / "notes.txt").touch()
    source = f"import sys; print(sys.argv[1:], file=open({str(record_path)!r}, 'w'), flush=True)"
    home.write_executable("tmutil", source)
    monkeypatch.setenv("PATH", str(home.bin_directory))
    serve(data_dir=data_directory)
    excluded = data_directory / CACHE_DIRECTORY if has_user_file else data_directory
    text = wait_until(lambda: record_path.exists() and record_path.read_text())
    assert text.strip() == str(["addexclusion", str(excluded)])
