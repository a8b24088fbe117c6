"""Executes the scheduler's output on MLX."""

import omlx_lite.models  # noqa: F401  # it must load OpenBLAS before MLX is imported
