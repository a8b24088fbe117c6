"""The dashboard in Chromium, against the real server."""

import base64
import contextlib
import io
import os
import re
import shutil
import threading
import time
from datetime import datetime
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from omlx_lite.config import ModelConfig
from tests.fake_hub import run_fake_hub
from tests.harness import assistant_message, generate_text, system_message, user_message, wait_until
from tests.samples import GREETING

BROWSERS = [
    "chromium",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
]
BROWSER_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
]
HTML_PAYLOAD = '<img src=x onerror="document.title=1"><b>bold</b>'
EXCLUDED_TEXT = "This message is left out of later turns."
POLL_INTERVAL_MS = 1000
DOWNLOAD_PROGRESS = re.compile(r"downloading.*[\d.]+ MB of [\d.]+ MB", re.IGNORECASE)


@pytest.fixture(scope="module")
def browser():
    if not (executable := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip("requires Chromium or Chrome")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=Path(executable), args=BROWSER_FLAGS)


@pytest.fixture
def page(browser):
    """A page with empty storage. An uncaught error or a request to another host fails the test."""
    viewport = {"width": 1280, "height": 800}
    with browser.new_context(viewport=viewport, locale="en-US", reduced_motion="reduce") as context:
        page, errors, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.clock.install()  # time still passes, and tests can skip ahead
        yield page
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in urls)


@pytest.fixture
def hub(tmp_path, monkeypatch, standin):
    """A hub whose downloads stop halfway until `hub.unblocked` is set."""
    with run_fake_hub(tmp_path, monkeypatch) as hub:
        hub.repositories["org/remote"] = standin()
        hub.unblocked.clear()
        yield hub


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def open_view(page, name):
    page.get_by_role("link", name=name).click()


def poll_until_text(locator, pattern):
    """Skip the page's poll intervals until the text of `locator` matches `pattern`."""

    def poll_once():
        locator.page.clock.fast_forward(POLL_INTERVAL_MS)
        locator.page.wait_for_timeout(100)
        return re.search(pattern, locator.text_content())

    wait_until(poll_once)


def submit_message(page, text):
    """Send `text` from the chat, and return the body of its request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as request_info:
        page.get_by_label("Message").press("Enter")
    return request_info.value.post_data_json


def complete_turn(page, text):
    body = submit_message(page, text)
    expect(page.locator(".turn").last).to_contain_text("tokens a second")
    return body


@contextlib.contextmanager
def pause_engine(server, num_steps):
    """Let the engine run `num_steps` steps, and block it until the context exits."""
    resumed = threading.Event()
    steps = server.record_steps(lambda scheduled: len(steps) > num_steps and resumed.wait(60))
    try:
        yield
    finally:
        resumed.set()


def assert_fits_viewport(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def encode_png(color, size=(96, 64)):
    buffer = io.BytesIO()
    Image.new("RGB", size, color).save(buffer, "PNG")
    return buffer.getvalue()


def attach_file(page, name, data):
    with page.expect_file_chooser() as chooser_info:
        get_button(page, "Attach images").click()
    chooser_info.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})


def paste_image(page, data):
    page.context.grant_permissions(["clipboard-write"])
    script = """(bytes) => navigator.clipboard.write([
        new ClipboardItem({"image/png": new Blob([new Uint8Array(bytes)], {type: "image/png"})})
    ])"""
    page.evaluate(script, list(data))
    page.get_by_label("Message").press("ControlOrMeta+V")


def test_api_key_unlocks_every_view_and_text_is_never_parsed_as_html(serve, page):
    server = serve(api_key="secret")
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The API key is invalid.")
    expect(page.get_by_label("API key")).to_have_attribute("aria-invalid", "true")
    page.keyboard.type("secret\n")  # replaces the wrong key, which is selected
    expect(page.get_by_text("Hit rate")).to_be_visible()

    server.script_output(f"{HTML_PAYLOAD}\n</think>\n\n{HTML_PAYLOAD}")
    open_view(page, "Chat")
    expect(page.locator("#chat-model")).to_have_value("qwen")
    for _ in range(2):
        complete_turn(page, HTML_PAYLOAD)
    cache_summary = re.compile(r"[1-9]\d+ cached.*\d tokens a second.*1 turn replayed")
    expect(page.locator(".turn").last).to_contain_text(cache_summary)
    page.locator(".turn summary").last.press("Enter")
    for selector in (".user", ".reasoning", ".content"):
        expect(page.locator(f".turn {selector}").last).to_be_visible()
        expect(page.locator(f".turn {selector}").last).to_have_text(HTML_PAYLOAD)
    expect(get_button(page, "Send")).to_be_in_viewport(ratio=1)
    assert_fits_viewport(page)

    for view, text in (("Models", "loaded, "), ("Requests", "prefilled"), ("Reasoning", "50.0%")):
        open_view(page, view)
        expect(page.locator(f"#{view.lower()}-view")).to_contain_text(text)
        assert_fits_viewport(page)
    assert page.locator("main img, main b").count() == 0


def test_chat_and_settings_survive_a_reload_until_new_chat(serve, standin, page):
    server = serve(extra_models={"other": ModelConfig(source=str(standin()))})
    page.goto(f"{server.url}/#chat")
    page.locator("#chat-model").select_option("other")
    page.get_by_role("switch", name="Thinking").uncheck()
    page.get_by_text("System prompt").click()
    page.get_by_label("System prompt").fill("Be brief.")
    server.script_output("**Hello**")
    complete_turn(page, "First")
    expect(page.locator(".turn summary")).to_be_hidden()

    page.reload()
    expect(page.locator(".content strong")).to_have_text("Hello")
    body = complete_turn(page, "Second")
    assert (body["model"], body["enable_thinking"]) == ("other", False)
    assert body["messages"] == [
        system_message("Be brief."),
        user_message("First"),
        assistant_message("**Hello**"),
        user_message("Second"),
    ]

    get_button(page, "New chat").click()
    page.reload()
    expect(page.locator("#chat-model")).to_have_value("other")
    expect(page.locator(".turn")).to_have_count(0)


def test_markdown_is_rendered_without_images_and_falls_back_to_text(server, page):
    markdown = "# Title\n\n- `code`\n\n[link](/health) ![image](/static/icon.svg)"
    server.script_output(f"</think>\n\n{markdown}")
    page.goto(f"{server.url}/#chat")
    complete_turn(page, "**Plain**")
    expect(page.locator(".content h1")).to_have_text("Title")
    expect(page.locator(".content li code")).to_have_text("code")
    expect(page.get_by_role("link", name="image")).to_have_attribute("target", "_blank")
    expect(page.locator(".user")).to_have_text("**Plain**")
    assert page.locator(".turn img").count() == 0

    page.route("**/api/markdown", lambda route: route.abort())
    complete_turn(page, "Again")
    expect(page.locator(".content").last).to_have_text(markdown)


def test_transcript_follows_long_replies_until_the_user_scrolls_up(serve, page):
    server = serve(num_draft_tokens=0)
    server.script_output("a\n" * 6 + "</think>\n\n" + "a\n\n" * 20 + "End")
    page.goto(f"{server.url}/#chat")
    for turn_index in range(2):
        complete_turn(page, "line\n" * 30)
        expect(page.locator(".content").nth(turn_index)).to_contain_text("End")
        expect(page.locator(".turn .legend").last).to_be_in_viewport()

    with pause_engine(server, num_steps=34):
        submit_message(page, "Third")
        expect(page.locator(".content").last.locator("p").nth(3)).to_be_in_viewport()
        expect(get_button(page, "Stop")).to_be_in_viewport(ratio=1)
        page.locator("#transcript").hover()
        page.mouse.wheel(0, -10_000)
        expect(page.locator(".user").first).to_be_in_viewport()
    expect(page.locator(".content").last).to_contain_text("End")
    expect(get_button(page, "Send")).to_be_visible()
    expect(page.locator(".user").first).to_be_in_viewport()


def test_stopped_turns_are_marked_and_can_be_retried(serve, page):
    server = serve(num_draft_tokens=0)
    page.goto(f"{server.url}/#chat")
    with server.block_engine():
        submit_message(page, "Before the first token")
        expect(page.locator(".waiting")).to_be_visible()
        get_button(page, "Stop").click()
        expect(page.locator(".outcome")).to_contain_text(f"Stopped. {EXCLUDED_TEXT}")
        expect(page.get_by_label("Message")).to_be_focused()
    server.wait_until_idle()
    with pause_engine(server, num_steps=10):
        submit_message(page, "While thinking")
        expect(page.locator(".turn .reasoning").last).to_be_visible()
        get_button(page, "Stop").click()
        expect(page.get_by_text(EXCLUDED_TEXT)).to_have_count(2)
    assert complete_turn(page, "Third")["messages"] == [user_message("Third")]

    with page.expect_request("**/v1/chat/completions") as request_info:
        get_button(page, "Retry").first.dblclick()
    messages = request_info.value.post_data_json["messages"]
    assert [message["content"] for message in messages[::2]] == ["Third", "Before the first token"]
    expect(page.locator(".user")).to_have_text(
        ["While thinking", "Third", "Before the first token"]
    )
    expect(page.get_by_text(EXCLUDED_TEXT)).to_have_count(1)


def test_partial_answer_survives_a_reload_and_stays_in_the_history(serve, page):
    server = serve(num_draft_tokens=0)
    server.script_output("</think>\n\nPartial" + " a" * 20)
    page.goto(f"{server.url}/#chat")
    with pause_engine(server, num_steps=12):
        submit_message(page, "First")
        expect(page.locator(".content")).to_contain_text("Partial")
        with page.expect_request("**/api/stats"):  # each poll stores the partial answer
            page.clock.fast_forward(POLL_INTERVAL_MS)
        page.reload()
        expect(page.locator(".outcome")).to_have_text("Stopped.")
    assert complete_turn(page, "Second")["messages"][1]["content"].startswith("Partial")


def test_length_limit_and_refusal_are_shown_in_the_chat_and_the_request_list(serve, page):
    server = serve(max_model_len=128)
    server.script_output("</think>\n\n" + "word " * 200)
    page.goto(f"{server.url}/#chat")
    complete_turn(page, "Hello")
    expect(page.locator(".outcome")).to_have_text("The reply reached the length limit.")
    submit_message(page, generate_text(200))
    expect(page.locator(".outcome.error")).to_contain_text(re.compile(f"128.*{EXCLUDED_TEXT}"))
    expect(get_button(page, "Retry")).to_be_in_viewport()

    open_view(page, "Requests")
    rows = page.locator("#request-list > li")
    expect(rows).to_contain_text([re.compile("refused.*400: .*128"), "length"])
    date = datetime.fromtimestamp(server.context.metrics.recent_records[0].arrival_time)
    expect(rows.last).to_contain_text(f"{date:%b} {date.day}, ")


def test_cancelled_prefill_reports_only_the_computed_tokens(server, page):
    page.goto(f"{server.url}/#chat")
    with pause_engine(server, num_steps=1):
        submit_message(page, generate_text(2500))
        poll_until_text(page.locator(".turn"), r"Prefilling, [1-9]\d?%")
        get_button(page, "Stop").click()
        wait_until(lambda: not server.context.metrics.active_records)
    wait_until(lambda: server.context.metrics.recent_records)
    open_view(page, "Requests")
    record = server.http.get("/api/requests").json()["requests"][0]
    assert 0 < record["computed_tokens"] < record["prompt_tokens"]
    expected_text = "{computed_tokens:,} of {prompt_tokens:,} prefilled".format(**record)
    expect(page.locator("#request-list")).to_contain_text(expected_text)
    expect(page.locator("#request-list")).not_to_contain_text("stored")


def test_cache_miss_names_the_message_by_ordinal_and_role(server, page):
    history = [user_message("First"), assistant_message("Answer")]
    for seed in (1, 2):
        server.send_chat_request([*history, user_message(generate_text(50, seed))], max_tokens=4)
    history += [user_message("Edited"), assistant_message("Answer"), user_message("Last")]
    server.send_chat_request(history, max_tokens=4)
    page.goto(f"{server.url}/#requests")
    expect(page.locator("#request-list .notice").first).to_contain_text("3rd of 5 messages (user)")


def test_frozen_server_shows_a_notice_in_the_viewport_until_it_recovers(server, page):
    page.set_viewport_size({"width": 360, "height": 400})
    page.goto(server.url)
    page.get_by_text("No requests yet.").scroll_into_view_if_needed()
    metrics, frozen, resumed = server.context.metrics, threading.Event(), threading.Event()

    def block_event_loop():
        frozen.set()
        resumed.wait(60)
        return type(metrics).get_totals(metrics)

    metrics.get_totals = block_event_loop
    try:
        page.clock.fast_forward(POLL_INTERVAL_MS)
        assert frozen.wait(30)
        page.clock.fast_forward(5000)
        expect(page.get_by_role("alert")).to_have_text("The server is not responding.")
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    finally:
        resumed.set()
    page.clock.fast_forward(POLL_INTERVAL_MS)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_delete_moves_the_focus_and_clear_all_names_stored_responses(server, page):
    response = server.openai.responses.create(model="qwen", input="Hello")
    for index in range(4):
        entry = {"toolCallId": f"call_{index}", "reasoning": f"Entry {index}"}
        server.http.post("/api/cache/reasoning", json=entry).raise_for_status()
    page.goto(f"{server.url}/#reasoning")
    summaries = page.locator("#entries summary")
    for index in range(3):
        summaries.nth(index).click()
    get_button(page, "Delete").first.press("Enter")
    expect(summaries).to_have_count(4)
    expect(summaries.first).to_be_focused()
    # The delay lets the next entry's button move under the pointer before the second click.
    get_button(page, "Delete").first.dblclick(delay=150)
    expect(summaries).to_have_count(3)
    assert server.http.get("/api/cache/reasoning").json()["total"] == 3

    with page.expect_event("dialog") as dialog_info:
        page.once("dialog", lambda dialog: dialog.accept())
        get_button(page, "Clear all").click()
    assert "stored Responses" in dialog_info.value.message
    expect(page.get_by_text("No stored turns.")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    assert server.http.get(f"/v1/responses/{response.id}").status_code == 404


def test_model_loads_and_unloads_and_a_refusal_outlasts_polling(server, page):
    page.goto(f"{server.url}/#models")
    row = page.locator("#model-list li")
    get_button(page, "Unload qwen").click()
    expect(row).to_contain_text(re.compile(r"not loaded.*MB · [\d,]+ tokens of context fit"))
    get_button(page, "Load qwen").press("Enter")
    poll_until_text(row, "loaded, ")
    expect(get_button(page, "Unload qwen")).to_be_focused()

    server.script_output("word " * 1000)
    server.record_steps(lambda scheduled: time.sleep(0.05))
    with server.open_raw_request({"messages": GREETING}):
        wait_until(lambda: server.context.metrics.active_records)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("in use")
    server.wait_until_idle()
    for _ in range(2):
        with page.expect_response("**/api/models"):
            page.clock.fast_forward(POLL_INTERVAL_MS)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    get_button(page, "Dismiss").click()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_pull_shows_progress_and_models_that_cannot_be_pulled_say_why(serve, hub, tmp_path, page):
    large_directory = hub.repositories["org/large"] = tmp_path / "large"
    shutil.copytree(hub.repositories["org/remote"], large_directory)
    os.truncate(large_directory / "model.safetensors", 2**30)
    models = {name: ModelConfig(source=f"org/{name}") for name in ("remote", "large", "absent")}
    page.goto(f"{serve(memory=2**29, extra_models=models).url}/#models")
    rows = {name: page.locator("#model-list li", has_text=f"org/{name}") for name in models}
    expect(rows["remote"]).to_contain_text("not downloaded")
    get_button(page, "Pull absent").click()
    get_button(page, "Pull remote").click()
    poll_until_text(rows["remote"], DOWNLOAD_PROGRESS)
    expect(get_button(page, "Pull remote")).to_be_disabled()
    hub.unblocked.set()
    poll_until_text(rows["remote"], "not loaded")
    expect(get_button(page, "Load remote")).to_be_focused()
    expect(rows["absent"].locator(".error")).to_contain_text("404")
    expect(rows["large"]).to_contain_text("does not fit")
    expect(get_button(page, "Pull large")).to_be_disabled()


def test_chat_shows_the_download_that_its_message_starts(serve, hub, page):
    page.goto(f"{serve(extra_models={'remote': ModelConfig(source='org/remote')}).url}/#chat")
    page.locator("#chat-model").select_option("remote")
    submit_message(page, "Hello")
    poll_until_text(page.locator(".turn"), DOWNLOAD_PROGRESS)
    hub.unblocked.set()
    expect(page.locator(".turn")).to_contain_text("tokens a second")


def test_pasted_and_attached_images_reach_the_model_and_survive_a_reload(serve, standin, page):
    server = serve(standin(vision=True))
    page.goto(f"{server.url}/#chat")
    attach_file(page, "damaged.png", b"not an image")
    expect(page.get_by_role("alert")).to_contain_text("damaged.png is not a readable")
    for color in ("red", "green"):
        attach_file(page, f"{color}.png", encode_png(color))
    get_button(page, "Remove green.png").click()
    paste_image(page, encode_png("blue"))
    expect(page.locator("#attachments canvas")).to_have_count(2)
    first_message = complete_turn(page, "Compare")["messages"][0]
    *image_parts, text_part = first_message["content"]
    images = [base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in image_parts]
    assert images[0] == encode_png("red") and text_part["text"] == "Compare"
    assert Image.open(io.BytesIO(images[1])).convert("RGB").getpixel((0, 0)) == (0, 0, 255)

    page.reload()
    canvas = page.get_by_role("img", name="red.png")
    expect(canvas).to_have_attribute("width", "96")
    pixel = canvas.evaluate(
        "(canvas) => [...canvas.getContext('2d').getImageData(9, 9, 1, 1).data]"
    )
    assert pixel == [255, 0, 0, 255]
    assert complete_turn(page, "More")["messages"][0] == first_message
    first_record, second_record = server.context.metrics.recent_records
    assert second_record.num_cached_tokens >= first_record.num_prompt_tokens


def test_chat_excludes_embedding_models_and_images_for_text_only_models(serve, standin, page):
    server = serve(extra_models={"embed": ModelConfig(source=str(standin()), task="embedding")})
    usage = server.openai.embeddings.create(
        model="embed", input="Hello", encoding_format="float"
    ).usage
    page.goto(f"{server.url}/#requests")
    expect(page.locator("#request-list li")).to_have_text(
        re.compile(f"embeddingsended after [\\d.]+ m?s0 cached{usage.prompt_tokens} prefilled$")
    )
    open_view(page, "Chat")
    expect(page.locator("#chat-model option")).to_have_text(["qwen"])
    paste_image(page, encode_png("blue"))
    expect(page.get_by_role("alert")).to_contain_text("The model qwen does not take images.")
    expect(page.locator("#attachments canvas")).to_have_count(0)
