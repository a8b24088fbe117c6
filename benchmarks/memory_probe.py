"""Run `MODULE:FUNCTION ARGUMENTS...`, and on SIGUSR1 write MLX's active bytes to `active_memory`.

This measures all servers identically. It runs in each server's virtualenv, so it uses only stdlib.
"""

import gc
import pkgutil
import signal
import sys
from pathlib import Path


def write_active_memory(*_: object) -> None:
    gc.collect()
    temp_path = Path("active_memory.tmp")
    temp_path.write_text(str(sys.modules["mlx.core"].get_active_memory()))
    temp_path.replace("active_memory")


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, write_active_memory)
    del sys.path[0], sys.argv[0]
    sys.exit(pkgutil.resolve_name(sys.argv[0])())
