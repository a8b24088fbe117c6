"""omlx-lite, its peers and an mlx-lm baseline, on the same weights and the same BLAS."""

import contextlib
import gc
import json
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache, make_prompt_cache

from benchmarks import conversation
from benchmarks.conversation import Completion, Json, load_tokenizer
from benchmarks.launch import ServerProcess, launch_server
from benchmarks.reference import load_reference_model
from omlx_lite.models import HAS_OPENBLAS

OMLX_LITE, BASELINE = "omlx-lite", "baseline"
RAPID_MLX_PYTHON = Path(__file__).parent.parent / ".tools/rapid-mlx/bin/python"
PEERS = ("mlx_lm.server", "rapid-mlx") if RAPID_MLX_PYTHON.exists() else ("mlx_lm.server",)
MEMORY_PROBE = Path(__file__).with_name("memory_probe.py")


@dataclass(frozen=True)
class Server:
    process: ServerProcess
    request_options: Json

    def send_chat_request(self, messages: list[Json], **options: Any) -> Completion:
        client = self.process.client
        return conversation.send_chat_request(client, messages, **self.request_options, **options)

    def read_active_memory(self) -> int:
        result_path = self.process.log_path.with_name("active_memory")
        result_path.unlink(missing_ok=True)
        self.process.popen.send_signal(signal.SIGUSR1)
        while not result_path.exists() and self.process.popen.poll() is None:
            time.sleep(0.05)
        return int(result_path.read_text())


@contextlib.contextmanager
def start_server(
    name: str, model_directory: Path, temp_directory: Path, *flags: object, **entry: object
) -> Iterator[Server]:
    """Start server `name` with default settings, a separate HOME and one warm-up request.

    `entry` has the keys of omlx-lite's entry in models.yaml.
    """
    home_directory = temp_directory / name
    home_directory.mkdir(exist_ok=True)
    if name == OMLX_LITE:
        config = {"models": {str(model_directory): {"source": str(model_directory), **entry}}}
        (home_directory / "models.yaml").write_text(json.dumps(config))
    probe_command = [sys.executable, MEMORY_PROBE]
    commands = {
        OMLX_LITE: [*probe_command, "omlx_lite.cli.main:main", "serve", model_directory],
        "mlx_lm.server": [*probe_command, "mlx_lm.server:main", "--model", model_directory],
        "rapid-mlx": [
            *(RAPID_MLX_PYTHON, MEMORY_PROBE, "rapid_mlx.cli:cli_entrypoint"),
            *("serve", model_directory, "--no-mllm"),
            *("--reasoning-parser", "qwen3", "--enable-auto-tool-choice"),
            *("--tool-call-parser", "qwen3_coder_xml"),
        ],
    }
    env = {"HOME": str(home_directory), "OMLX_LITE_DATA_DIR": str(home_directory / "data")}
    env |= {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "RAPID_MLX_TELEMETRY": "0"}
    env |= {"LD_PRELOAD": "libopenblas.so.0"} if HAS_OPENBLAS else {}
    with launch_server([*commands[name], *flags], home_directory, env) as process:
        # rapid-mlx disables thinking unless the request sets enable_thinking.
        options = {"model": str(model_directory), "chat_template_kwargs": {"enable_thinking": True}}
        server = Server(process, options)
        server.send_chat_request([{"role": "user", "content": "Hello"}], max_tokens=8)
        gc.freeze()  # a full collection in this process would add 0.1 s to a measured latency
        yield server


@contextlib.contextmanager
def start_all_servers(
    model_directory: Path, temp_directory: Path, head: str | None = None
) -> Iterator[dict[str, Server]]:
    """Run all servers concurrently, so that interleaved measurements share the machine's drift."""
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(
                start_server(name, model_directory, temp_directory, draft_model=head)
            )
            for name in (OMLX_LITE, *PEERS)
        }


class Baseline:
    """mlx-lm's in-process generation loop, timed without HTTP, template, detokenizer or cache."""

    def __init__(self, model_directory: Path) -> None:
        self._tokenizer = load_tokenizer(model_directory)
        self._model = load_reference_model(model_directory)
        self.send_chat_request([{"role": "user", "content": "Hello"}], max_tokens=8)

    def send_chat_request(self, messages: list[Json], max_tokens: int) -> Completion:
        text = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        completion, start_time = Completion(prompt_tokens=len(token_ids)), time.perf_counter()
        for token_id, _ in generate_step(mx.array(token_ids), self._model, max_tokens=max_tokens):
            completion.chunk_times.append(time.perf_counter() - start_time)
            if token_id == self._tokenizer.eos_token_id:
                break
        mx.synchronize()
        completion.output_tokens = len(completion.chunk_times)
        return completion

    def measure_forward_pass(self, num_cached_tokens: int, num_new_tokens: int) -> float:
        """Return the median seconds to compute `num_new_tokens` after `num_cached_tokens`."""
        return median(self._time_forward_pass(num_cached_tokens, num_new_tokens) for _ in range(3))

    def _time_forward_pass(self, num_cached_tokens: int, num_new_tokens: int) -> float:
        cache = make_prompt_cache(self._model)
        self._model(mx.array([[0]]), cache=cache)
        for layer in (layer for layer in cache if isinstance(layer, KVCache)):
            _, num_heads, _, head_dim = layer.keys.shape
            shape = (1, num_heads, num_cached_tokens + num_new_tokens, head_dim)
            zeros = mx.zeros(shape, layer.keys.dtype)
            layer.update_and_fetch(zeros, zeros)
            layer.offset = num_cached_tokens - 1
        mx.eval(self._model(mx.array([[0]]), cache=cache))  # excludes buffer copies from the timing
        start_time = time.perf_counter()
        self._model(mx.arange(100, 100 + num_new_tokens)[None], cache=cache)[0, -1].argmax().item()
        return time.perf_counter() - start_time
