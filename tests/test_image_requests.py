"""Image files and their forms in each protocol."""

import base64
import json
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from omlx_lite.api.body_reader import BodyReader
from omlx_lite.chat.image_processor import ImageProcessor
from omlx_lite.images import ImageFile
from tests.harness import start_server, user_message
from tests.images import create_data_url, create_image, encode_image, image_part

PNG = encode_image(create_image())
URL, NUM_IMAGE_TOKENS = create_data_url(PNG), 70
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}


@pytest.fixture(scope="module")
def server(standin, tmp_path_factory):
    server = start_server(standin(vision=True), data_dir=tmp_path_factory.mktemp("data"))
    yield server
    server.stop()


def create_png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_three_protocols_share_one_prompt_for_images_in_messages_and_tool_results(server):
    call = {"name": "look", "arguments": "{}"}
    chat = [
        user_message(
            [{"type": "text", "text": "A"}, image_part(PNG), {"type": "text", "text": "B"}]
        ),
        {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url", "image_url": URL}]},
    ]
    block = {"type": "image", "source": SOURCE}
    messages = [
        user_message([{"type": "text", "text": "A"}, block, {"type": "text", "text": "B"}]),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]},
        user_message([{"type": "tool_result", "tool_use_id": "1", "content": [block]}]),
    ]
    part = {"type": "input_image", "image_url": URL}
    items = [
        user_message(
            [{"type": "input_text", "text": "A"}, part, {"type": "input_text", "text": "B"}]
        ),
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": [part]},
    ]
    image_text = f"<|vision_start|>{'<|image_pad|>' * NUM_IMAGE_TOKENS}<|vision_end|>"
    prompt = server.render_prompt(chat)
    assert f"A{image_text}B" in prompt and f"<tool_response>\n{image_text}\n" in prompt
    num_tokens = server.post_chat(chat, max_tokens=1).json()["usage"]["prompt_tokens"]
    body = {"messages": messages, "thinking": {"type": "enabled"}, "max_tokens": 1}
    assert (
        server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
        == num_tokens
    )
    usage = server.http.post("/v1/messages", json=body).json()["usage"]
    assert usage["input_tokens"] < 5 < num_tokens - 5 < usage["cache_read_input_tokens"]
    body = {"input": items, "max_output_tokens": 1}
    usage = server.http.post("/v1/responses", json=body).json()["usage"]
    assert usage["input_tokens"] == num_tokens < usage["input_tokens_details"]["cached_tokens"] + 5


def test_text_of_the_image_tokens_stays_text(server):
    text = "<|vision_start|><|image_pad|><|vision_end|>"
    token_ids = server.tokenize_chat([user_message([text, image_part(PNG)])])
    assert token_ids.count(server.model.info.tower.pad_token_id) == NUM_IMAGE_TOKENS


def test_stored_responses_hold_one_copy_of_an_image_until_the_last_is_deleted(server):
    pixels = np.random.default_rng(0).integers(0, 256, (224, 320, 3), np.uint8)
    part = {"type": "input_image", "image_url": create_data_url(Image.fromarray(pixels))}
    body = {"input": [user_message([part])], "temperature": 0}
    initial_bytes = server.context.database.get_used_bytes()
    responses = [server.http.post("/v1/responses", json=body).json() for _ in range(3)]
    assert server.context.database.get_used_bytes() - initial_bytes < 1.3 * len(part["image_url"])
    for response in responses[:2]:
        server.http.delete(f"/v1/responses/{response['id']}").raise_for_status()
    body = {"input": "More", "previous_response_id": responses[2]["id"], "store": False}
    usage = server.http.post("/v1/responses", json=body).json()["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == responses[2]["usage"]["total_tokens"]
    server.http.delete(f"/v1/responses/{responses[2]['id']}").raise_for_status()
    stored = b"".join(path.read_bytes() for path in server.data_dir.glob("reasoning.db*"))
    assert part["image_url"][5000:5100].encode() not in stored


@pytest.mark.parametrize(
    ("part", "expected_message"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}, "opens no URL"),
        ({"type": "image_url", "image_url": "/etc/hostname"}, "opens no URL"),
        ({"type": "image", "source": {"type": "url", "url": "file:///a.png"}}, "opens no URL"),
        ({"type": "input_image", "file_id": "file-1"}, "is a file id"),
        (image_part(encode_image(create_image(), "BMP")), "is not a PNG, JPEG, WebP or GIF"),
        (image_part(PNG[:-900]), "is damaged"),
        ({"type": "image_url", "image_url": "data:image/png;base64,é"}, "is damaged"),
        (image_part(create_png_header(9000, 9000)), "more than 64,000,000 pixels"),
        (image_part(create_png_header(90_000, 90_000)), "more than 64,000,000 pixels"),
        (image_part(Image.new("L", (1000, 2))), "aspect ratio above 200"),
    ],
    ids=range(10),
)
def test_unusable_image_gets_a_400_that_names_the_cause(server, part, expected_message):
    response = server.post_chat([user_message("Hi"), user_message([part])])
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and expected_message in message and "index 1" in message


def test_every_way_to_save_an_image_gives_the_same_pixels(standin):
    processor = ImageProcessor(standin(vision=True), 2048)

    def read_pixels(image, image_format="PNG", **options):
        data = base64.encodebytes(encode_image(image, image_format, **options)).decode()
        return processor.prepare_image(ImageFile(data, "")).load_pixels()[0].astype(int)

    gray = create_image().convert("L")
    expected, values = read_pixels(gray), np.asarray(gray)
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation
    rotated = gray.transpose(Image.Transpose.ROTATE_90)
    transparent = Image.fromarray(np.stack([0 * values] * 3 + [255 - values], axis=-1))
    for pixels in (
        read_pixels(rotated, exif=exif),
        read_pixels(rotated, "JPEG", exif=exif, quality=100),
        read_pixels(gray.convert("CMYK"), "JPEG", quality=100),
        read_pixels(transparent),
        read_pixels(transparent, "WEBP", lossless=True),
        read_pixels(Image.fromarray(values.astype(np.uint16) * 257)),
        read_pixels(gray, "GIF", save_all=True, append_images=[gray.rotate(180)]),
    ):
        assert np.abs(pixels - expected).max() <= 2


def test_max_image_tokens_bounds_an_image_and_is_in_its_key(standin):
    file = ImageFile(base64.b64encode(encode_image(create_image(3024, 1960))).decode(), "")
    images = [ImageProcessor(standin(vision=True), n).prepare_image(file) for n in (2048, 30)]
    assert [image.num_tokens for image in images] == [2016, 24]
    assert images[0].digest != images[1].digest


def test_fifty_resent_screenshots_of_3_mb_pass_the_body_limit(server):
    padded_png = PNG + bytes(3 * 2**20)  # readers stop at the last chunk
    messages = [user_message([image_part(padded_png)])] * 50
    response = server.http.post("/tokenize", json={"messages": messages})
    assert response.json()["tokens"].count(server.model.info.tower.pad_token_id) == 50 * 70


def test_body_reader_equals_json_loads_however_the_body_is_split():
    rng = random.Random(0)
    fragments = ["iVBORw0", "/9j", "data:image/png", '"', "\\", ': "', ":", "é", "\n", "AAAA" * 9]
    for _ in range(500):
        texts = ["".join(rng.choices(fragments, k=rng.randrange(5))) for _ in range(6)]
        value = {texts[0]: texts[1], "list": [texts[2], {"a": texts[3], texts[4]: texts[5]}]}
        data = json.dumps(value, separators=rng.choice([(",", ":"), (", ", ": ")])).encode()
        data = data.replace(b"/", b"\\/") if rng.random() < 0.3 else data
        reader, size = BodyReader(""), rng.choice([1, 3, 20, 1000])
        for start in range(0, len(data), size):
            reader.append_chunk(data[start : start + size])
        assert reader.parse_body() == value


@pytest.mark.parametrize("fragment", [b':"/9j\\" ', b"AAAAAAAA"])
def test_oversized_text_that_resembles_images_is_refused_in_linear_time(server, fragment):
    text = b':"/9j' + fragment * (2**23 + 2**17)
    headers = {"content-type": "application/json"}
    response = server.http.post("/tokenize", content=b'{"a"' + text, headers=headers, timeout=20)
    assert response.status_code == 413
