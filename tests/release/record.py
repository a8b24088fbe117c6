"""Write the release fixture: `python -m tests.release.record`, in a checkout of that release.

The fixture holds a tiny random model, a data directory that the release wrote, the release's
responses to requests that depend on that directory, and the release's public names.
"""

import json
import shutil
import tempfile
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.release.public_names import OPTIONS, PROTOCOLS, collect_public_names
from tests.release.server import FIXTURE_DIRECTORY, run_server

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
CONFIG = {
    "model_type": "qwen3_5",
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "max_position_embeddings": 4096,
}


def write_model(directory):
    directory.mkdir()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tags = ("think", "tool_call", "tool_response")
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    tokenizer.save(str(directory / "tokenizer.json"), pretty=False)
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (directory / "config.json").write_text(json.dumps(CONFIG))
    shutil.copy("templates/native.jinja", directory / "chat_template.jinja")
    mx.random.seed(0)
    weights = dict(tree_flatten(qwen3_5.Model(qwen3_5.ModelArgs.from_dict(CONFIG)).parameters()))
    weights = {name: w * 4 if w.ndim == 2 else w for name, w in weights.items()}
    mx.save_safetensors(str(directory / "model.safetensors"), weights, {"format": "mlx"})


def write_conversations(client):
    """Return the next request of each conversation, as a client that drops reasoning sends it."""

    def extend_chat(body, text):
        message = client.post(CHAT, json=body).json()["choices"][0]["message"]
        message.pop("reasoning_content", None)
        calls = message.get("tool_calls", [])
        following = [{"role": "tool", "tool_call_id": c["id"], "content": text} for c in calls]
        following = following or [{"role": "user", "content": text}]
        return body | {"messages": [*body["messages"], message, *following]}

    def create_chat(system, **fields):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Café?"}]
        return OPTIONS | {"messages": messages, "max_tokens": 30} | fields

    chat = extend_chat(extend_chat(create_chat("A long rule. " * 25), "Why?"), "How?")
    unthinking_chat = extend_chat(create_chat("No thinking.", reasoning_effort="none"), "Why?")
    tool_loop = extend_chat(create_chat("Tools.", model="json", **PROTOCOLS[CHAT][1]), "Lit.")
    response = OPTIONS | {"input": "First.", "max_output_tokens": 30}
    for text in ("Second.", "Third."):
        response_id = client.post(RESPONSES, json=response).json()["id"]
        response = response | {"input": text, "previous_response_id": response_id}
    client.post(
        "/api/cache/reasoning", json={"toolCallId": "posted", "reasoning": {"effort": "low"}}
    )
    return [(CHAT, chat), (CHAT, unthinking_chat), (CHAT, tool_loop), (RESPONSES, response)]


def summarize_response(response):
    """Return the parts of a response that depend on the stored data."""
    usage, report = response["usage"], response["cache_report"]
    details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
    if "choices" in response:
        reasoning = response["choices"][0]["message"].get("reasoning_content")
        texts = [reasoning, response["choices"][0]["message"]["content"]]
    else:
        texts = [item["content"][0]["text"] for item in response["output"]]
    return {
        "prompt_tokens": usage.get("prompt_tokens") or usage["input_tokens"],
        "cached_tokens": details["cached_tokens"],
        "tier": report["tier"],
        "replayed": report["replayed"],
        "texts": texts,
    }


def main():
    write_model(FIXTURE_DIRECTORY / "model")
    with run_server(FIXTURE_DIRECTORY / "data") as client:
        requests = write_conversations(client)
    (FIXTURE_DIRECTORY / "data/lock").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        with run_server(
            shutil.copytree(FIXTURE_DIRECTORY / "data", Path(directory, "a"))
        ) as client:
            entries = client.get("/api/cache/reasoning").json()["entries"]
            exchanges = [
                [route, body, summarize_response(client.post(route, json=body).json())]
                for route, body in requests
            ]
        with run_server(Path(directory, "b")) as client:
            names = collect_public_names(client)
    expected = {"entries": entries, "exchanges": exchanges}
    (FIXTURE_DIRECTORY / "expected.json").write_text(json.dumps(expected))
    (FIXTURE_DIRECTORY / "public_names.txt").write_text("\n".join([*sorted(names), ""]))


if __name__ == "__main__":
    main()
