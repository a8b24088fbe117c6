"""What the service runs: `serve`, with nothing that depends on the shell that installed it."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omlx_lite.config import find_config_file, load_config
from omlx_lite.errors import SetupError
from omlx_lite.settings import Settings

# Where the models and the config are, and how to reach the hub.
_INHERITED_VARIABLE = re.compile(
    r"HF_\w+|XDG_(CACHE|CONFIG|DATA)_HOME|SSL_CERT_(FILE|DIR)|(?i:(https?|all|no)_proxy)"
)


@dataclass(frozen=True)
class ServiceDefinition:
    command: list[str]
    environment: dict[str, str]

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "ServiceDefinition":
        """`options` holds the parameters of `serve` that differ from their defaults."""
        options = dict(options)
        model, api_key = options.pop("model", None), options.pop("api_key", None)
        if path := find_config_file(Path(options["config"]) if "config" in options else None):
            options["config"] = path
        for name in {"config", "data_dir"} & options.keys():
            options[name] = Path(options[name]).expanduser().absolute()
        config = load_config(path, model)
        if model and model not in load_config(path, None).models and Path(model).is_dir():
            model = config.models[config.default].source  # an absolute path
        address = {name: options[name] for name in ("host", "port") if name in options}
        Settings(Path(), api_key=api_key, **address)  # raises SetupError

        command = [sys.executable, "-P", "-m", "omlx_lite", "serve"]
        for name, values in options.items():
            for value in values if isinstance(values, list | tuple) else [values]:
                command.append(f"--{name.replace('_', '-')}={value}")
        command += ["--", model] if model else []
        environment = {k: v for k, v in os.environ.items() if _INHERITED_VARIABLE.fullmatch(k)}
        environment |= {"OMLX_LITE_API_KEY": api_key} if api_key else {}  # not in `ps` output
        for text in (*command, *environment.values()):
            if not text.isprintable():
                raise SetupError("A service's options and variables must be printable text.")
        return cls(command, environment)
