"""`python -m omlx_lite.cli.leased_server LOCK_FILE serve ...`: serve until the last lease ends."""

import fcntl
import os
import signal
import sys
import threading

from omlx_lite.cli.main import main


def stop_after_last_lease(lock_path: str) -> None:
    # Never closed: the exclusive lock makes a new command wait until this process has exited.
    fcntl.flock(os.open(lock_path, os.O_RDWR), fcntl.LOCK_EX)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=stop_after_last_lease, args=[sys.argv.pop(1)], daemon=True).start()
    main()
