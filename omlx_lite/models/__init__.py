"""Forward passes on MLX. Only this package and `worker` import MLX."""

import ctypes
import sys


def _load_openblas() -> bool:
    """MLX on Linux bundles a slow reference BLAS. A library that is loaded first overrides it."""
    try:
        return sys.platform == "linux" and bool(ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL))
    except OSError:
        return False


HAS_OPENBLAS = _load_openblas()
