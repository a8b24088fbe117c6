"""sentence-transformers and transformers on torch, in an environment of their own.

It reads one JSON request from each line of its input, and prints the outputs and the seconds.
"""

import json
import sys
import time
from functools import cache

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, logging


@cache
def load_model(kind: str, source: str):
    if kind == "logits":
        return AutoModelForCausalLM.from_pretrained(source)
    return (SentenceTransformer if kind == "embedding" else CrossEncoder)(source)


def compute_outputs(kind: str, model, inputs: list) -> list:
    if kind == "embedding":
        return model.encode(inputs)
    if kind == "rerank":
        return model.predict(inputs, activation_fn=torch.nn.Sigmoid())
    with torch.no_grad():
        return torch.stack([model(torch.tensor([row])).logits[0, -1] for row in inputs])


logging.disable_progress_bar()
for line in sys.stdin:
    kind, source, inputs = json.loads(line)
    model, start_time = load_model(kind, source), time.perf_counter()
    outputs = compute_outputs(kind, model, inputs)
    print(json.dumps([time.perf_counter() - start_time, outputs.tolist()]), flush=True)
