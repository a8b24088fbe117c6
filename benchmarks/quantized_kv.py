"""What `kv_bits` costs in perplexity and in speed."""

import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median

from benchmarks import report
from benchmarks.comparison import build_messages
from benchmarks.conversation import generate_text_by_tokens, send_chat_request
from benchmarks.decoding import get_decode_rate
from benchmarks.launch import launch_omlx_lite
from benchmarks.report import Json
from benchmarks.standin import StandinConfig, build_standin

BITS = {"unquantized": None, "8 bits": 8, "4 bits": 4}


def write_config(directory: Path, source: Path) -> None:
    entry = {"source": str(source), "num_draft_tokens": 0}
    models = {name: entry | {"kv_bits": bits} for name, bits in BITS.items()}
    (directory / "models.yaml").write_text(json.dumps({"models": models}))


def measure_perplexity(directory: Path) -> Iterator[Json]:
    write_config(directory, source := report.fetch_model("smollm2-135m"))
    prompts = [generate_text_by_tokens(source, random.Random(seed), 1024) for seed in range(3)]
    with launch_omlx_lite(directory) as server:
        for name in BITS:
            body = {"model": name, "prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0}
            choices = server.client.post("/v1/completions", json=body).json()["choices"]
            values = [value for c in choices for value in c["logprobs"]["token_logprobs"][1:]]
            yield {"KV": name, "perplexity": f"{math.exp(-mean(values)):.3f}"}


def measure_decode_speed(directory: Path) -> Iterator[Json]:
    standin = build_standin(directory / "model", StandinConfig(layers=8))
    for label, source, num_tokens in (
        ("SmolLM2", report.fetch_model("smollm2-135m"), 2000),
        ("stand-in", standin, 6000),
    ):
        write_config(directory, source)
        text = generate_text_by_tokens(source, random.Random(0), num_tokens)
        messages, rates = (
            build_messages(f"{text}\n\nExplain this at length."),
            {n: [] for n in BITS},
        )
        with launch_omlx_lite(directory, "--disk-cache", 0) as server:
            for name in [*BITS] * 3:
                completion = send_chat_request(server.client, messages, model=name, max_tokens=32)
                rates[name].append(get_decode_rate(completion))
        yield {"tokens/s": f"{label}, {num_tokens:,} tokens of context"} | {
            n: median(r) for n, r in rates.items()
        }
