"""Benchmarks, and the stand-in model and clients that the tests share with them."""

import os

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

import omlx_lite.models  # noqa: F401  (loads the server's BLAS, so it must precede any MLX import)
