"""An in-process server (app, engine thread and MLX) on a loopback port, and test helpers."""

import contextlib
import dataclasses
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import mlx.core as mx
import openai
import uvicorn

from benchmarks import conversation
from benchmarks.reference import generate_reference_text, normalize_output
from omlx_lite.api.app import create_app
from omlx_lite.cli.assembly import open_context
from omlx_lite.config import Config, ModelConfig
from omlx_lite.settings import Settings
from tests.samples import GREETING

SETTINGS_FIELDS = {field.name for field in dataclasses.fields(Settings)}


def start_server(model_directory, extra_models=None, **options):
    """Serve `model_directory` as "qwen". `options` holds `Settings` and `ModelConfig` fields."""
    settings = Settings(**{k: v for k, v in options.items() if k in SETTINGS_FIELDS})
    model_options = {k: v for k, v in options.items() if k not in SETTINGS_FIELDS}
    model_config = ModelConfig(source=str(model_directory), **model_options)
    config = Config("qwen", {"qwen": model_config, **(extra_models or {})})
    return Server(model_directory, settings, config)


class ScriptedLogitsProcessor:
    is_active = True

    def __init__(self, state, token_ids):
        self._state, self._token_ids = state, token_ids

    def process_logits(self, logits, draft_token_ids):
        end = (
            self._state.num_output_tokens
            + 1
            + (0 if draft_token_ids is None else len(draft_token_ids))
        )
        indices = (min(index, len(self._token_ids) - 1) for index in range(end - len(logits), end))
        preferred_ids = mx.array([self._token_ids[index] for index in indices])
        return logits + 1e4 * (mx.arange(logits.shape[1]) == preferred_ids[:, None])


class Server:
    def __init__(self, model_directory, settings, config):
        self.model_directory, self.data_dir = model_directory, settings.data_dir
        self._stack = stack = contextlib.ExitStack()
        self.context = stack.enter_context(open_context(settings, config))
        self.engine, self.model = self.context.engine, self.context.models.opened["qwen"]
        self.runner, self.scheduler = self.engine.core.runner, self.engine.core.scheduler
        self.cache, self.disk = self.scheduler.policy.cache, self.runner.payload_store.disk
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        uvicorn_config = uvicorn.Config(
            create_app(self.context), log_config=None, access_log=False, timeout_graceful_shutdown=1
        )
        http_server = uvicorn.Server(uvicorn_config)
        thread = threading.Thread(target=http_server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, http_server, "should_exit", True)
        headers = {"x-api-key": settings.api_key} if settings.api_key else {}
        self.http = stack.enter_context(
            httpx.Client(base_url=self.url, timeout=60, headers=headers, trust_env=False)
        )
        self.stop = stack.close

    @property
    def openai(self):
        client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            _strict_response_validation=True,
        )
        return self._stack.enter_context(client)

    @property
    def anthropic(self):
        client = anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0)
        return self._stack.enter_context(client)

    def send_chat_request(self, messages, **options):
        return conversation.send_chat_request(self.http, messages, **options)

    def post_chat(self, messages, **options):
        body = {"messages": messages, "temperature": 0} | options
        return self.http.post("/v1/chat/completions", json=body)

    def wait_until_idle(self):
        return conversation.wait_until_idle(self.http)

    def run_conversation(self, num_tool_calls, history_mode, **options):
        options = {"seed": 0, "pause": self.wait_until_idle, "system_words": 150} | options
        completions = conversation.run_conversation(
            self.http, self.model_directory, num_tool_calls, history_mode, **options
        )
        return list(completions)

    def tokenize_chat(self, messages, **options):
        response = self.http.post("/tokenize", json={"messages": messages} | options)
        assert response.is_success, response.text
        return response.json()["tokens"]

    def render_prompt(self, messages, **options):
        return self.model.tokenizer.decode_tokens(self.tokenize_chat(messages, **options))

    def script_output(self, *segments):
        """Make the model prefer `segments` (strings or token ids). A grammar can still overrule."""
        tokenizer, token_ids = self.model.tokenizer, []
        for segment in segments:
            token_ids += tokenizer.encode_text(segment) if isinstance(segment, str) else [segment]
        token_ids.append(tokenizer.control_token_ids["<|im_end|>"])

        def sample_tokens(bitmasks):
            for state in self.runner.states.values() if segments else ():
                state.logits_processor = ScriptedLogitsProcessor(state, token_ids)
            type(self.runner).sample_tokens(self.runner, bitmasks)

        self.runner.sample_tokens = sample_tokens

    def record_steps(self, on_step=lambda scheduled: None):
        """Return a list that gets each step's scheduled requests. `on_step` precedes the step."""
        steps = []

        def execute_model(scheduler_output):
            if scheduler_output.scheduled:
                steps.append(scheduler_output.scheduled)
                on_step(scheduler_output.scheduled)
            type(self.runner).execute_model(self.runner, scheduler_output)

        self.runner.execute_model = execute_model
        return steps

    def send_together(self, chats, **options):
        """Send `chats` so that the engine receives all of them in one step."""
        with ThreadPoolExecutor(len(chats)) as pool, self.block_engine(len(chats)) as unblock:
            futures = [pool.submit(self.send_chat_request, chat, **options) for chat in chats]
            unblock()
        return [future.result() for future in futures]

    def encode_bytewise(self, text):
        """Return a non-canonical tokenization of `text`, with one token per byte."""
        tokenizer = self.model.tokenizer
        token_ids_by_byte = {
            tokenizer.get_token_bytes(token_id): token_id for token_id in range(300)
        }
        return [token_ids_by_byte[bytes([byte])] for byte in text.encode()]

    def assert_matches_cold_run(self, messages, completion, **options):
        """Assert that `completion` equals mlx-lm's output for `messages` with an empty cache."""
        token_ids = self.tokenize_chat(messages, **options)
        assert len(token_ids) == completion.prompt_tokens
        max_tokens = completion.output_tokens
        expected = generate_reference_text(self.model_directory, token_ids, max_tokens)
        assert normalize_output(completion) == normalize_output(expected)

    @contextlib.contextmanager
    def block_engine(self, num_requests=0):
        """Block the engine thread. The yielded function unblocks it once `num_requests` queue."""
        unblocked = threading.Event()
        self.engine.call_in_thread(lambda: unblocked.wait(30))

        def unblock_engine():
            wait_until(lambda: len(self.context.metrics.active_records) >= num_requests)
            unblocked.set()

        try:
            yield unblock_engine
        finally:
            unblocked.set()

    @contextlib.contextmanager
    def open_raw_request(self, body, path="/v1/chat/completions"):
        """Send `body` over a raw socket, and disconnect when the context exits."""
        data = json.dumps(body).encode()
        headers = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n"
        headers += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(headers.encode() + data)
            yield connection


def request_both_modes(server, messages=GREETING, **options):
    """Assert that streaming and non-streaming output match, and return the streamed completion."""
    streamed = server.send_chat_request(messages, **options)
    choice = server.post_chat(messages, **options).json()["choices"][0]
    message = choice["message"]
    reasoning, content = message.get("reasoning_content", ""), message["content"] or ""
    functions = [call["function"] for call in message.get("tool_calls", [])]
    assert streamed.output == (reasoning, content, functions)
    assert streamed.finish_reason == choice["finish_reason"]
    return streamed


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {timeout} s."
        time.sleep(0.005)
    return value


def generate_text(num_words, seed=0):
    return conversation.generate_text(random.Random(seed), num_words)


def system_message(content):
    return {"role": "system", "content": content}


def user_message(content):
    return {"role": "user", "content": content}


def assistant_message(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool_message(completion, content="Done."):
    return {"role": "tool", "tool_call_id": completion.tool_calls[0]["id"], "content": content}


def parse_events(response):
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
