"""A chat with screenshots, beside a text chat and mlx-vlm's server."""

import base64
import io
import json
import random
import textwrap
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

from PIL import Image, ImageDraw

from benchmarks.comparison import TURN_DELAY_SECONDS, build_messages
from benchmarks.conversation import (
    generate_text,
    generate_text_by_tokens,
    send_chat_request,
    to_history_message,
)
from benchmarks.launch import ServerProcess, launch_omlx_lite, launch_server
from benchmarks.report import Json
from benchmarks.standin import StandinConfig, build_standin

PEER_PYTHON = Path(__file__).parent.parent / ".tools/vlm-server/bin/python"
SCREEN_SIZE, NUM_IMAGE_TOKENS = (1280, 800), 1000
QUESTIONS = ("Why?", "How?", "When?", "Where?", "Who?") * 2


def create_screenshot(
    rng: random.Random, size: tuple[int, int] = SCREEN_SIZE, padding: int = 0
) -> Json:
    """A screen of text, as a content part. `padding` adds that many bytes to the file."""
    image = Image.new("RGB", size, "white")
    text = "\n".join(textwrap.wrap(generate_text(rng, 1500), 170))
    ImageDraw.Draw(image).multiline_text((8, 8), text, "navy", font_size=15)
    image.save(buffer := io.BytesIO(), "PNG")
    data = base64.b64encode(buffer.getvalue() + bytes(padding)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def create_history(parts: list[Json]) -> list[Json]:
    answer = {"role": "assistant", "content": "I see."}
    return [m for part in parts for m in ({"role": "user", "content": [part]}, answer)][:-1]


def measure_later_turns(directory: Path) -> Iterator[Json]:
    model = build_standin(
        directory / "model", StandinConfig(layers=4, think=60, answer=30, vision=True)
    )
    rng, options = random.Random(0), {"model": str(model), "enable_thinking": True}
    screenshots = create_history([create_screenshot(rng) for _ in range(10)])
    texts = [generate_text_by_tokens(model, rng, NUM_IMAGE_TOKENS + 2) for _ in range(10)]
    # Its prefix cache is off by default.
    env = {
        "APC_ENABLED": "1",
        "LD_PRELOAD": "libopenblas.so.0",
        "HOME": str(directory),
        "HF_HUB_OFFLINE": "1",
    }
    command = [PEER_PYTHON, "-m", "mlx_vlm.server", "--host", "127.0.0.1", "--model", model]
    with (
        launch_omlx_lite(directory, model) as server,
        launch_server(command, directory / "peer", env) as peer,
    ):
        chats = {
            "omlx-lite, screenshots": (server.client, list(screenshots)),
            "omlx-lite, text": (
                server.client,
                create_history([{"type": "text", "text": t} for t in texts]),
            ),
            "mlx-vlm, screenshots": (peer.client, list(screenshots)),
        }
        completions = {name: [] for name in chats}
        for question in QUESTIONS:
            for name, (client, messages) in chats.items():
                time.sleep(TURN_DELAY_SECONDS)
                completions[name].append(send_chat_request(client, messages, **options))
                messages += [
                    to_history_message(completions[name][-1], "echo"),
                    *build_messages(question),
                ]
    ttfts = {name: median(c.ttft for c in turns[1:]) for name, turns in completions.items()}
    for name, (_, messages) in chats.items():
        yield {
            "chat": name,
            "body, MB": len(json.dumps(messages)) / 2**20,
            "prompt tokens": completions[name][-1].prompt_tokens,
            "cached tokens": completions[name][-1].cached_tokens,
            "TTFT, ms": 1000 * ttfts[name],
            "against ours": ttfts[name] / ttfts["omlx-lite, screenshots"],
        }


def measure_resent_images(directory: Path) -> Iterator[Json]:
    """The files are padded to 3 MB, so that their size and not their prefill is measured."""
    model, rng = build_standin(directory / "model", StandinConfig(vision=True)), random.Random(0)
    parts = [create_screenshot(rng, (256, 256), 3 * 2**20) for _ in range(50)]
    # Serialized beforehand, because that would stall this process's own stream.
    body = json.dumps({"messages": create_history(parts), "max_tokens": 1}).encode()

    def send_body(server: ServerProcess) -> float:
        """httpx copies the rest of a body after each write, which takes seconds at this size."""
        url, start_time = server.client.base_url.join("/v1/chat/completions"), time.perf_counter()
        request = urllib.request.Request(str(url), body, {"content-type": "application/json"})
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        return time.perf_counter() - start_time

    with launch_omlx_lite(directory, model) as server, ThreadPoolExecutor(1) as pool:
        send_body(server)
        stream = pool.submit(
            send_chat_request,
            server.client,
            build_messages("Hi"),
            logit_bias={8002: -100},
            temperature=2,
            max_tokens=800,
        )
        time.sleep(0.3)
        seconds = send_body(server)
        if stream.done():
            raise SystemExit("The stream ended before the request did, so its gaps are not valid.")
        gaps = [end - start for start, end in pairwise(stream.result().chunk_times)]
    yield {
        "body, MB": len(body) / 2**20,
        "request, ms": 1000 * seconds,
        "longest gap in a stream, ms": 1000 * max(gaps),
    }
