import contextlib
import functools
import os
import tempfile

# Two test processes share two cores, so additional BLAS threads only add contention.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Use full float32 precision on Metal too, and ignore the user's OMLX_LITE_* settings.
os.environ["MLX_ENABLE_TF32"] = "0"
for name in [name for name in os.environ if name.startswith("OMLX_LITE_")]:
    del os.environ[name]

# Nor may a test read or write the user's models.yaml or pulled models.
os.environ["XDG_CONFIG_HOME"] = tempfile.mkdtemp(prefix="omlx-lite-config-")

import pytest  # noqa: E402

from benchmarks.standin import StandinConfig, build_standin  # noqa: E402
from benchmarks.standin_head import build_standin_with_head  # noqa: E402
from tests.harness import start_server  # noqa: E402


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """A factory that builds each stand-in once. Short default outputs keep the tests fast."""
    directories = {}

    def get_model_directory(template="qwen3_8", **options):
        config = StandinConfig(template, **({"think": 24, "answer": 10} | options))
        if config not in directories:
            directories[config] = build_standin(tmp_path_factory.mktemp("model"), config)
        return directories[config]

    return get_model_directory


@pytest.fixture(scope="session")
def standin_with_head(standin, tmp_path_factory):
    """A factory that returns the directories of a target and of its MTP head."""

    @functools.cache
    def get_directories(template="qwen3_8", **options):
        source = standin(template, **({"think": 60} | options))
        return build_standin_with_head(source, tmp_path_factory.mktemp("mtp"), skew=0.02)

    return get_directories


@pytest.fixture
def serve(standin, tmp_path_factory):
    """A factory that starts servers and stops them at teardown."""
    with contextlib.ExitStack() as stack:

        def create_server(model_directory=None, **options):
            options.setdefault("data_dir", tmp_path_factory.mktemp("data"))
            server = start_server(model_directory or standin(), **options)
            stack.callback(server.stop)
            return server

        yield create_server


@pytest.fixture
def server(serve):
    return serve()
