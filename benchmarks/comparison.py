"""What the comparisons with other servers share: models, prompts and result rows."""

import random
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

import mlx.core as mx

from benchmarks import report
from benchmarks.conversation import (
    Completion,
)
from benchmarks.report import Json
from benchmarks.servers import (
    BASELINE,
    OMLX_LITE,
    PEERS,
    Server,
    start_all_servers,
)
from benchmarks.standin_head import build_standin_with_head

COLUMNS = [OMLX_LITE, *PEERS, BASELINE]
TURN_DELAY_SECONDS = 1.0  # between a completion and the next user message
TEXT_PROMPTS = [
    *("Explain how a sailing boat can travel against the wind.", "Why do leaves change colour?"),
    *("Tell a story about a lighthouse keeper.", "Describe how bread is made, step by step."),
    *("Write a letter to a friend about a rainy holiday.", "How does a bicycle stay upright?"),
    *("Describe the life of a honey bee.", "Give advice to someone who is learning the piano."),
]


def build_row(
    workload: str, values: dict[str, float], ratio: float, relative_to: str, target: float
) -> Json:
    """Build a result row. A `ratio` above 1 means that omlx-lite outperforms `relative_to`."""
    metrics = {name: values.get(name) for name in COLUMNS}
    comparison = {"ratio": ratio, "relative to": relative_to, "target": target}
    return {"workload": workload} | metrics | comparison


def compare_with_best_peer(workload: str, values: dict[str, float], target: float) -> Json:
    """Build a result row for a metric where lower is better."""
    ratio = min(values[peer] for peer in PEERS) / values[OMLX_LITE]
    return build_row(workload, values, ratio, "best peer", target)


def measure_medians(runners: dict, measure: Callable[..., float], inputs: list) -> dict[str, float]:
    """Return each runner's median of `measure(runner, input)`, interleaving the runners."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for runner_input, name in product(inputs, runners):
        time.sleep(0.3)  # the previous runner may still be writing its cache
        samples[name].append(measure(runners[name], runner_input))
    return {name: median(values) for name, values in samples.items()}


def send_concurrent_requests(
    server: Server, chats: list[list[Json]], **options: object
) -> list[Completion]:
    with ThreadPoolExecutor(len(chats)) as pool:
        return list(pool.map(lambda messages: server.send_chat_request(messages, **options), chats))


def build_messages(user_prompt: str, system_prompt: str = "") -> list[Json]:
    system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return [*system_messages, {"role": "user", "content": user_prompt}]


class BenchmarkContext:
    def __init__(self, model: str | None, head: str | None, temp_directory: Path) -> None:
        self.model, self.head, self._temp_directory = model, head, temp_directory
        self.rng = random.Random(7)
        self.scenario_rows: list[Json] = []

    def create_temp_directory(self) -> Path:
        return Path(mkdtemp(dir=self._temp_directory))

    def start_servers(
        self, model_directory: Path, head: str | None = None
    ) -> AbstractContextManager[dict[str, Server]]:
        return start_all_servers(model_directory, self.create_temp_directory(), head or self.head)

    def prepare_model(self, template: str = "qwen3_8", layers: int = 8, **options: int) -> Path:
        standin_options = {"template": template, "layers": layers} | options
        return report.prepare_model(self.model, self._temp_directory, **standin_options)

    def prepare_model_with_head(self) -> tuple[Path, str]:
        """Return `--model` and `--head`, or a memory-bound stand-in and a constructed head."""
        if self.model:
            return report.fetch_model(self.model), self.head or report.get_head(self.model)
        source = self.prepare_model(layers=12, mlp=16384)
        target, head = build_standin_with_head(source, self.create_temp_directory(), skew=0.07)
        return target, str(head)

    def prepare_pretrained_model(self) -> Path:
        """Return `--model`, or SmolLM2 converted to float32 so that every server uses BLAS."""
        if self.model:
            return report.fetch_model(self.model)
        model_directory = self.create_temp_directory() / "smollm2"
        shutil.copytree(report.fetch_model("smollm2-135m"), model_directory)
        weights_path = str(model_directory / "model.safetensors")
        weights = {name: array.astype(mx.float32) for name, array in mx.load(weights_path).items()}
        mx.eval(weights)
        mx.save_safetensors(weights_path, weights, {"format": "mlx"})
        return model_directory
