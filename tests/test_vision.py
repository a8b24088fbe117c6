"""Images against mlx-vlm, and through the prefix cache."""

import functools
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_vlm.models import qwen3_5
from transformers import Qwen2VLImageProcessorPil

from benchmarks.conversation import TOOLS, load_tokenizer, to_history_message
from omlx_lite.chat import image_processor
from omlx_lite.models.vision import VisionTower
from tests.harness import generate_text, tool_message, user_message
from tests.images import create_image, image_part

WIDE, TALL = create_image(416, 192, seed=1), create_image(200, 488, seed=2)
NUM_OUTPUT_TOKENS = 12


def create_chat(first=WIDE, second=TALL, num_words=20):
    parts = [generate_text(num_words), image_part(first), "And", image_part(second), "Compare."]
    return [user_message([{"type": "text", "text": p} if isinstance(p, str) else p for p in parts])]


@functools.cache
def load_reference(directory):
    config = qwen3_5.ModelConfig.from_dict(json.loads((directory / "config.json").read_text()))
    model = qwen3_5.Model(config)
    model.load_weights(list(model.sanitize(mx.load(str(directory / "model.safetensors"))).items()))
    model.eval()
    return model


def compute_reference_logprobs(directory, messages, images, output_ids):
    """The prompt too is built without the server's code: by the template, from image parts."""
    tokenizer, model = load_tokenizer(directory), load_reference(directory)
    inputs = Qwen2VLImageProcessorPil.from_pretrained(directory)(images)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    first, *segments = text.split("<|image_pad|>")
    counts = np.prod(inputs["image_grid_thw"], axis=1) // 4
    text = first + "".join("<|image_pad|>" * n + t for n, t in zip(counts, segments, strict=True))
    prompt_ids = tokenizer.encode(text)
    pixels, grids = mx.array(inputs["pixel_values"]), mx.array(inputs["image_grid_thw"])
    output = model(mx.array([prompt_ids + output_ids[:-1]]), pixels, image_grid_thw=grids)
    logits = output.logits[0, len(prompt_ids) - 1 :]
    return prompt_ids, np.array(logits - mx.logsumexp(logits, -1, keepdims=True))


def check_against_reference(server, messages, response, images=(WIDE, TALL), directory=None):
    body, tokenizer = response.json(), server.model.tokenizer
    ids_by_bytes = {tokenizer.get_token_bytes(i): i for i in range(8020)}
    entries = body["choices"][0]["logprobs"]["content"]
    output_ids = [ids_by_bytes[bytes(entry["bytes"])] for entry in entries]
    prompt_ids, expected = compute_reference_logprobs(
        directory or server.model_directory, messages, list(images), output_ids
    )
    assert body["usage"]["prompt_tokens"] == len(prompt_ids)
    assert server.tokenize_chat(messages) == prompt_ids
    assert output_ids == expected.argmax(-1).tolist() and len(output_ids) == NUM_OUTPUT_TOKENS
    top_values = [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries]
    assert np.abs(np.array(top_values) + np.sort(-expected)[:, :20]).max() < 1e-3
    return body["usage"]["prompt_tokens_details"]["cached_tokens"]


def post_with_logprobs(server, messages):
    return server.post_chat(messages, max_tokens=NUM_OUTPUT_TOKENS, top_logprobs=20)


@pytest.fixture
def encoded_images(monkeypatch):
    """Gets the grid of each image that the tower starts to encode."""
    grids, embed_patches = [], VisionTower.embed_patches

    def record_grid(tower, pixels, *grid):
        grids.append(grid)
        return embed_patches(tower, pixels, *grid)

    monkeypatch.setattr(VisionTower, "embed_patches", record_grid)
    return grids


def test_logits_match_mlx_vlm_whole_cut_batched_and_after_a_restart(serve, standin):
    server = serve(standin(vision=True, layers=4))
    messages = create_chat()
    assert check_against_reference(server, messages, post_with_logprobs(server, messages)) == 0
    server.stop()
    server = serve(server.model_directory, data_dir=server.data_dir)
    response = post_with_logprobs(server, messages)
    assert check_against_reference(server, messages, response) > 200
    assert response.json()["cache_report"]["tier"] == "disk"

    server.http.delete("/api/cache")
    vars(server.scheduler.token_budget).update(exclusive=37, shared=37)
    steps = server.record_steps()
    options = {"messages": [user_message("Hi")], "max_tokens": 100_000, "stream": True}
    with server.open_raw_request(options | {"logit_bias": {"8002": -100}}):
        response = post_with_logprobs(server, messages)
    assert check_against_reference(server, messages, response) < 100  # the system prompt
    sizes = [sorted(entry.num_tokens for entry in step) for step in steps]
    assert sizes.count([1, 37]) >= 3 and sizes.count([1, 1]) >= 5


def test_qwen_layout_gives_the_same_logits(serve, standin, tmp_path):
    source = standin(vision=True)
    shutil.copytree(source, tmp_path / "model")
    weights = mx.load(str(source / "model.safetensors"))
    kernel_name = "vision_tower.patch_embed.proj.weight"
    weights[kernel_name] = mx.moveaxis(weights[kernel_name], -1, 1)
    renamed = {key.replace("vision_tower", "model.visual"): a for key, a in weights.items()}
    mx.save_safetensors(str(tmp_path / "model/model.safetensors"), renamed, {"format": "mlx"})
    server, messages = serve(tmp_path / "model"), create_chat()
    response = post_with_logprobs(server, messages)
    check_against_reference(server, messages, response, directory=source)


def test_changed_image_misses_the_cache_from_that_image_on(serve, standin, encoded_images):
    server = serve(standin(vision=True))
    changed = TALL.copy()
    changed.putpixel((100, 400), (1, 2, 3))
    original = create_chat(num_words=250)
    baseline = post_with_logprobs(server, original).json()
    pad_id = server.model.info.tower.pad_token_id
    token_ids = server.tokenize_chat(original)
    starts = [i for i, t in enumerate(token_ids) if t == pad_id != token_ids[i - 1]]
    assert starts[0] > 256
    for first, second, index in (
        (WIDE, changed, 1),
        (WIDE, TALL.transpose(2).transpose(0), 1),
        (TALL, WIDE, 0),
    ):
        messages = create_chat(first, second, 250)
        response = post_with_logprobs(server, messages)
        assert response.json()["choices"] != baseline["choices"]
        num_cached = check_against_reference(server, messages, response, (first, second))
        assert num_cached == starts[index]
    assert len(encoded_images) == 4  # swapping the order encodes nothing


@pytest.mark.parametrize("template", ["qwen3_8", "qwen3_5_think"])
def test_tool_loop_with_screenshots_decodes_and_encodes_each_once(
    serve, standin_with_head, encoded_images, monkeypatch, template
):
    decoded, decode_image = [], image_processor.decode_image
    monkeypatch.setattr(
        image_processor, "decode_image", lambda file: decoded.append(1) or decode_image(file)
    )
    target, head = standin_with_head(template, vision=True, think=20)
    server = serve(target, draft_model=str(head), num_draft_tokens=2)
    messages, previous, num_accepted = [user_message("Look twice. USETOOL USETOOL")], None, 0
    for turn in range(4):
        completion = server.send_chat_request(messages, tools=TOOLS)
        num_accepted += completion.timings["draft_n_accepted"]
        if previous:
            num_new_tokens = completion.prompt_tokens - completion.cached_tokens
            assert num_new_tokens < 70 + 25 and not completion.cache_report["miss"]
            assert completion.cache_report["replayed"] == turn
        server.wait_until_idle()
        previous, parts = completion, [image_part(create_image(seed=turn))]
        messages += [
            to_history_message(completion, "drop"),
            tool_message(completion, parts) if completion.tool_calls else user_message(parts),
        ]
    assert len(decoded) == len(encoded_images) == 3 and num_accepted > 20
    cold = serve(target, num_draft_tokens=0, data_dir=server.data_dir / "cold")
    history = json.loads(json.dumps(messages[:-2]))
    for record, message in zip(
        server.context.turn_store.list_records(None, 9, 0)[::-1], history[1::2], strict=False
    ):
        message["reasoning_content"] = record.reasoning
    assert cold.send_chat_request(history, tools=TOOLS).output == previous.output


def test_corrupt_features_on_disk_are_encoded_again(serve, standin, encoded_images):
    server = serve(standin(vision=True))
    post_with_logprobs(server, create_chat())
    server.stop()
    for path in server.data_dir.rglob("*.kv"):
        path.write_bytes(path.read_bytes()[:-1])
    server, messages = (
        serve(server.model_directory, data_dir=server.data_dir),
        create_chat(TALL, WIDE),
    )
    check_against_reference(server, messages, post_with_logprobs(server, messages), (TALL, WIDE))
    assert len(encoded_images) == 4
