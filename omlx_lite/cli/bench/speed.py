"""Prefill and decode speed, with and without speculation."""

import inspect
import json
import random
import shutil
import uuid
from itertools import product
from statistics import median

from omlx_lite.cli.bench.profile import ESSAY_REQUEST, ModelProfile
from omlx_lite.cli.bench.repetition import TIME_MARGIN, repeat_cases
from omlx_lite.cli.bench.server import SPECULATION_ENTRIES, BenchServer
from omlx_lite.cli.bench.text import generate_text
from omlx_lite.types import Json

MAX_PREFILL_TOKENS, MAX_DECODE_TOKENS = 2048, 256
MIN_PREFILL_TOKENS, MIN_DECODE_TOKENS = 64, 8
CASES = list(product(("prefill", "decode prose", "decode copied code"), (False, True)))


def measure_speed(
    server: BenchServer, profile: ModelProfile, seconds: float, max_runs: int
) -> list[Json]:
    """Return a row for each workload, without speculation and with it."""
    requests = _build_requests(profile, TIME_MARGIN * seconds / len(CASES))

    def measure_case(case: tuple[str, bool]) -> Json:
        workload, has_speculation = case
        model, body = SPECULATION_ENTRIES[has_speculation], requests[workload]
        timings = server.send_chat_request(model, cache_salt=uuid.uuid4().hex, **body).timings
        if workload == "prefill":
            rate = 1000 * timings["prompt_n"] / timings["prompt_ms"]
            return timings | {"tokens": timings["prompt_n"], "rate": rate}
        return timings | {"tokens": timings["predicted_n"], "rate": timings["predicted_per_second"]}

    results = repeat_cases(server, "Speed", CASES, measure_case, max_runs)
    return [
        {
            "workload": workload,
            "speculation": has_speculation,
            "tokens": runs[0]["tokens"],
            "tokens_per_second": median(run["rate"] for run in runs),
            "draft_tokens": sum(run["draft_n"] for run in runs),
            "accepted_draft_tokens": sum(run["draft_n_accepted"] for run in runs),
            "runs": len(runs),
        }
        for (workload, has_speculation), runs in results.items()
    ]


def _build_requests(profile: ModelProfile, seconds: float) -> dict[str, Json]:
    """Return each workload's request body, sized to take `seconds` at most."""
    rng, max_tokens = random.Random(0), profile.max_model_len // 2
    # Halved, because attention makes a long prompt slower than the one that was measured.
    num_prefilled = min(seconds * profile.prefill_rate / 2, MAX_PREFILL_TOKENS, max_tokens)
    num_words = int(max(num_prefilled, MIN_PREFILL_TOKENS) / profile.tokens_per_word)
    # The code to copy is prefilled first, and is longer than the part that is decoded.
    num_decoded = min(seconds / profile.estimate_seconds(2, 1), MAX_DECODE_TOKENS, max_tokens // 2)
    num_decoded = int(max(num_decoded, MIN_DECODE_TOKENS))
    code = inspect.getsource(json.detect_encoding) + inspect.getsource(shutil.copyfileobj)
    code_block = f"```python\n{code[: 5 * num_decoded]}\n```"
    return {
        "prefill": {
            "messages": [{"role": "user", "content": generate_text(rng, num_words)}],
            "max_tokens": 1,
        },
        "decode prose": {
            "messages": [{"role": "user", "content": ESSAY_REQUEST + generate_text(rng, 10)}],
            "max_tokens": num_decoded,
        },
        "decode copied code": {
            "messages": [
                {"role": "user", "content": f"Repeat this code exactly:\n\n{code_block}"},
                {"role": "assistant", "content": "```python\ndef"},  # so that no preamble is timed
            ],
            "continue_final_message": True,
            "chat_template_kwargs": {"enable_thinking": False},
            "temperature": 0,
            "max_tokens": num_decoded,
        },
    }
