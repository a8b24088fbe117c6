"""Embeddings and reranking beside sentence-transformers: accuracy, speed, and a chat's share."""

import json
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np

from benchmarks import report
from benchmarks.conversation import generate_text, load_tokenizer, send_chat_request
from benchmarks.decoding import get_decode_rate
from benchmarks.launch import launch_omlx_lite
from benchmarks.report import Json
from benchmarks.standin import StandinConfig, build_standin, convert_to_embedding_model
from omlx_lite.config import ModelConfig
from omlx_lite.engine.pooling import PoolingProgress, PoolingRequest
from omlx_lite.models import loader
from omlx_lite.serving import pooling_model
from omlx_lite.storage.model_files import ModelFiles, resolve_model_directory
from omlx_lite.worker.pooler import Pooler

REFERENCE_PYTHON = Path(__file__).parent.parent / ".tools/retrieval/bin/python"
MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY, NUM_PASSAGES, NUM_ROUNDS = "How is an exception handled?", 2000, 4

Reference = Callable[[str, str, list], tuple[float, np.ndarray]]


def generate_passages(count: int) -> list[str]:
    rng = random.Random(0)
    return [generate_text(rng, rng.choice([5, 10, 20, 40, 80]) + i % 9) for i in range(count)]


def embed_texts(client: httpx.Client, model: str, texts: list[str]) -> np.ndarray:
    body = {"model": model, "input": texts, "truncate": True}
    data = client.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
    return np.array([item["embedding"] for item in data])


def score_texts(client: httpx.Client, model: str, texts: list[str]) -> np.ndarray:
    body = {"model": model, "query": QUERY, "documents": texts, "truncate": True}
    results = client.post("/v1/rerank", json=body).raise_for_status().json()["results"]
    return np.array([r["relevance_score"] for r in sorted(results, key=lambda r: r["index"])])


def measure_accuracy(client: httpx.Client, reference: Reference, directory: Path) -> Iterator[Json]:
    texts = [*generate_passages(10), "Café, 東京 und Zürich.", generate_text(random.Random(1), 700)]
    embedder, reranker = str(directory / "embedder"), str(directory / "reranker")
    tokenizer = load_tokenizer(directory / "reranker")
    head = f"<Instruct>: {pooling_model.RERANK_INSTRUCTION}\n<Query>: {QUERY}\n<Document>: "
    framing = pooling_model.RERANK_PREFIX, pooling_model.RERANK_SUFFIX
    prefix, suffix = map(tokenizer.encode, framing)
    _, logits = reference(
        "logits", reranker, [prefix + tokenizer.encode(head + t) + suffix for t in texts]
    )
    yes, no = logits[:, tokenizer.convert_tokens_to_ids(["yes", "no"])].T
    pairs, ended_texts = [[QUERY, t] for t in texts], [f"{t}<|endoftext|>" for t in texts]
    for model, compute, expected in (
        (MINILM, embed_texts, reference("embedding", MINILM, texts)[1]),
        (E5, embed_texts, reference("embedding", E5, texts)[1]),
        (CROSS_ENCODER, score_texts, reference("rerank", CROSS_ENCODER, pairs)[1]),
        ("embedder", embed_texts, reference("embedding", embedder, ended_texts)[1]),
        ("reranker", score_texts, 1 / (1 + np.exp(no - yes))),
    ):
        alone = np.concatenate([compute(client, model, [text]) for text in texts])
        errors = (
            np.abs(outputs - expected).max() for outputs in (alone, compute(client, model, texts))
        )
        yield {"model": model} | dict(zip(("alone", "in a batch"), map(float, errors), strict=True))


def measure_speed(client: httpx.Client, reference: Reference, directory: Path) -> Iterator[Json]:
    """The three take turns, on a part of the passages each time."""
    files = ModelFiles.from_directory(resolve_model_directory(MINILM))
    info = loader.inspect_model(files, b"", "embedding")
    model = pooling_model.PoolingModel(MINILM, ModelConfig(source=MINILM), info, 512)
    encoder, passages = loader.open_part(info, info, None), generate_passages(NUM_PASSAGES)

    def time_bare_passes(texts: list[str]) -> float:
        rows = [model.encode_input(text, "", model.max_model_len) for text in texts]
        rows.sort(key=lambda row: -len(row.token_ids))
        progress, start_time = (
            PoolingProgress(PoolingRequest(info, rows, "mean")),
            time.perf_counter(),
        )
        while progress.num_pending_tokens:
            Pooler().compute_outputs(encoder, progress.take_batch(1024))
        return time.perf_counter() - start_time

    def time_request(texts: list[str]) -> float:
        start_time = time.perf_counter()
        embed_texts(client, MINILM, texts)
        return time.perf_counter() - start_time

    timers = {
        "omlx-lite through HTTP": time_request,
        "our bare forward passes": time_bare_passes,
        "sentence-transformers": lambda texts: reference("embedding", MINILM, texts)[0],
    }
    parts = [passages[:20], *(passages[index::NUM_ROUNDS] for index in range(NUM_ROUNDS))]
    seconds = np.array([[timer(texts) for timer in timers.values()] for texts in parts])[1:].sum(0)
    for name, total in zip(timers, seconds.tolist(), strict=True):
        yield {"runner": name, "passages/s": NUM_PASSAGES / total, "our ratio": total / seconds[0]}


def measure_chat_share(
    client: httpx.Client, reference: Reference, directory: Path
) -> Iterator[Json]:
    def measure_rate() -> float:
        messages = [{"role": "user", "content": str(time.time())}]
        return get_decode_rate(send_chat_request(client, messages, model="chat"))

    before = measure_rate()
    with ThreadPoolExecutor(1) as pool:
        indexing = pool.submit(embed_texts, client, MINILM, generate_passages(NUM_PASSAGES // 2))
        time.sleep(0.5)
        during = measure_rate()
        if indexing.done():
            raise SystemExit("Indexing ended before the chat did, so the rate is not valid.")
    alone = (before + measure_rate()) / 2
    yield {"alone, tokens/s": alone, "during indexing": during, "ratio": during / alone}


BENCHMARKS = {"accuracy": measure_accuracy, "speed": measure_speed, "chat": measure_chat_share}


def main() -> None:
    options, results = report.parse_options(__doc__, BENCHMARKS, has_model_option=False), {}
    command = [REFERENCE_PYTHON, "-P", Path(__file__).with_name("retrieval_reference.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        TemporaryDirectory() as temp_path,
        subprocess.Popen(command, text=True, **pipes) as process,
    ):

        def run_reference(*request: object) -> tuple[float, np.ndarray]:
            print(json.dumps(request), file=process.stdin, flush=True)
            seconds, outputs = json.loads(process.stdout.readline())
            return seconds, np.array(outputs)

        directory, dense = Path(temp_path), StandinConfig(arch="dense", rerank=True)
        build_standin(directory / "chat", StandinConfig(layers=8))
        build_standin(directory / "reranker", dense)
        convert_to_embedding_model(build_standin(directory / "embedder", dense))
        models = {
            name: {"source": name} for name in ("chat", "embedder", MINILM, E5, CROSS_ENCODER)
        }
        models["reranker"] = {"source": "reranker", "task": "rerank"}
        (directory / "models.yaml").write_text(json.dumps({"models": models}))
        with launch_omlx_lite(directory) as server:
            for name in options.only:
                results[name] = list(BENCHMARKS[name](server.client, run_reference, directory))
                report.print_table(name, results[name])
    report.save_results("retrieval", None, results)


if __name__ == "__main__":
    main()
