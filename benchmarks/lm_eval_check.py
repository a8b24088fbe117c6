"""Compare lm-evaluation-harness log-likelihoods from /v1/completions with the mlx-lm reference."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import mlx.core as mx

from benchmarks import report
from benchmarks.conversation import load_tokenizer
from benchmarks.launch import launch_omlx_lite
from benchmarks.reference import compute_reference_logprobs, load_reference_model

LM_EVAL = Path(__file__).parent.parent / ".tools/clients/bin/lm_eval"
TOLERANCE = 1e-3
QUESTIONS = {  # the choice at index 0 is correct
    "The capital of France is": ["Paris", "Lisbon", "a kind of cheese"],
    "Bees make": ["honey", "bricks", "long speeches"],
    "At sea level, water boils at": ["100 degrees Celsius", "12 degrees Celsius", "noon"],
    "The opposite of cold is": ["hot", "purple", "Wednesday"],
    "A week has": ["seven days", "nine days", "four legs"],
    "To write a letter, she picked up a": ["pen", "saucepan", "crème brûlée"],
}


def run_lm_eval(model_directory: Path, temp_directory: Path) -> list[float]:
    """Return the log-likelihood of each choice in `QUESTIONS`."""
    documents = ({"text": text, "choices": choices} for text, choices in QUESTIONS.items())
    dataset_path = temp_directory / "task.jsonl"
    dataset_path.write_text("\n".join(map(json.dumps, documents)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(dataset_path)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (temp_directory / "facts.yaml").write_text(json.dumps(task))
    with launch_omlx_lite(temp_directory, model_directory) as server:
        model_args = f"model={model_directory},base_url={server.client.base_url}/v1/completions"
        command = [LM_EVAL, "--model", "local-completions", "--model_args", model_args]
        command += ["--tasks", "facts", "--include_path", temp_directory, "--batch_size", "4"]
        subprocess.run([*command, "--log_samples", "--output_path", temp_directory], check=True)
    (samples_path,) = temp_directory.rglob("samples_facts*.jsonl")
    samples = map(json.loads, samples_path.read_text().splitlines())
    return [float(logprob) for sample in samples for logprob, _ in sample["filtered_resps"]]


def compute_log_likelihood(model_directory: Path, context: str, choice: str) -> float:
    tokenizer = load_tokenizer(model_directory)
    logprobs = compute_reference_logprobs(model_directory, tokenizer.encode(f"{context} {choice}"))
    return sum(logprobs[len(tokenizer.encode(context)) - 1 :])


def main() -> None:
    model_directory = report.fetch_model("smollm2-135m")
    with TemporaryDirectory() as temp_path:
        actual = run_lm_eval(model_directory, Path(temp_path))
    load_reference_model(model_directory).set_dtype(mx.float32)  # the server's dtype on OpenBLAS
    expected = [
        compute_log_likelihood(model_directory, context, choice)
        for context, choices in QUESTIONS.items()
        for choice in choices
    ]
    max_error = max(abs(a - b) for a, b in zip(actual, expected, strict=True))
    print(f"{len(expected)} log-likelihoods differ from the reference by at most {max_error:.1e}.")
    sys.exit(max_error > TOLERANCE)


if __name__ == "__main__":
    main()
