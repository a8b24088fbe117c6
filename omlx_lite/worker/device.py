"""The device and its memory."""

import os

import mlx.core as mx
import numpy as np

from omlx_lite.errors import SetupError, summarize_error
from omlx_lite.models import HAS_OPENBLAS
from omlx_lite.models.sharding import broadcast_array, get_group

_WORKING_SET_KEY = "max_recommended_working_set_size"


def get_physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def get_default_budget() -> int:
    """Leaves memory for the operating system and other programs."""
    total_bytes = get_physical_memory()
    working_set_bytes = int(mx.device_info().get(_WORKING_SET_KEY, total_bytes))
    return min(working_set_bytes, total_bytes * 7 // 10)


def describe_device() -> str:
    kind = mx.default_device().type.name
    blas = " with OpenBLAS" if HAS_OPENBLAS and kind == "cpu" else ""
    return f"{mx.device_info().get('device_name', 'unknown')} ({kind}{blas})"


def describe_backend() -> str:
    """It determines the dtype that a model runs in."""
    return "gpu" if is_gpu() else "cpu with OpenBLAS" if HAS_OPENBLAS else "cpu"


def join_distributed_group() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    group = get_group()
    return (group.rank(), group.size()) if group else (0, 1)


def broadcast_integers(values: list[int]) -> list[int]:
    """Return rank 0's `values`."""
    return [int(value) for value in np.array(broadcast_array(mx.array(values)))]


def is_gpu() -> bool:
    return bool(mx.default_device() == mx.gpu)


def wire_memory(num_bytes: int) -> None:
    """macOS otherwise pages weights in for each token. Wiring more than them risks a panic."""
    mx.set_wired_limit(min(num_bytes, int(mx.device_info().get(_WORKING_SET_KEY, 0))))


def configure_memory(wired_limit: int | None, buffer_pool_bytes: int) -> None:
    mx.set_cache_limit(buffer_pool_bytes)  # freed buffers otherwise stay with the process
    if wired_limit:
        try:
            mx.set_wired_limit(wired_limit)
        except ValueError as error:
            raise SetupError(f"{summarize_error(error)}. Lower --wired-limit.") from error
