"""`suffix` in /v1/completions."""

import pytest

from benchmarks.reference import generate_reference_text
from tests.harness import generate_text

PREFIX, SUFFIX = generate_text(300) + "\nresult = comp", "\n" + generate_text(30, seed=1)


def complete_text(server, prompt, **options):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 6} | options
    return server.http.post("/v1/completions", json=body).json()


@pytest.mark.parametrize("arch", ["hybrid", "dense"])
def test_keystrokes_hit_the_cache_up_to_the_cursor(serve, standin, arch):
    server = serve(standin(arch=arch, fim=True))
    encode_text = server.model.tokenizer.encode_text
    for index, typed in enumerate(["", "u", "ut", "ute", "ute(", "ut"]):
        body = complete_text(server, PREFIX + typed, suffix=SUFFIX)
        token_ids = encode_text(
            f"<|fim_prefix|>{PREFIX}{typed}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
        )
        assert body["choices"][0]["text"] == generate_reference_text(
            server.model_directory, token_ids, 6
        )
        assert body["timings"]["cache_n"] >= (len(encode_text(PREFIX)) - 24) * (index > 0)


def test_output_ends_at_any_fill_in_the_middle_token(serve, standin):
    server = serve(standin(fim=True))
    for token in ("<|fim_pad|>", "<|file_sep|>", "<|fim_prefix|>", "<|endoftext|>"):
        server.script_output(f"pass{token}more")
        (choice,) = complete_text(server, "", suffix="x")["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("pass", "stop")
    plain, tagged = (
        complete_text(server, text, suffix=text)["usage"]["prompt_tokens"]
        for text in ("a", "<|fim_middle|>")
    )
    assert tagged > plain + 8  # a file's text is not a control token


def test_suffix_is_refused_without_the_tokens(server):
    assert "fill-in-the-middle" in complete_text(server, "a", suffix="b")["error"]["message"]
