"""Embeddings and reranking. `make bench-retrieval` compares them with torch."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.conversation import load_tokenizer, to_history_message
from benchmarks.reference import load_reference_model
from benchmarks.standin import convert_to_embedding_model
from omlx_lite.config import ModelConfig
from omlx_lite.engine import pooling
from omlx_lite.serving.pooling_model import RERANK_INSTRUCTION, RERANK_PREFIX, RERANK_SUFFIX
from tests.harness import generate_text, start_server, user_message, wait_until

QUERY = "How many people live in Berlin?"
PASSAGES = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Berlin is well known for its museums.",
    "Bread.",
]
# From sentence-transformers 6.3.0: the cosine of each passage with the query, and its logit.
EXPECTED_COSINES = [0.753829, 0.539063, 0.08637]
EXPECTED_LOGITS = [8.57061, -4.320081, -10.914916]
TEXTS = [generate_text(length, seed=length) for length in (3, 400, 40, 1, 42, 41)]


@pytest.fixture(scope="module")
def server(standin, tmp_path_factory):
    source, directory = (
        standin(arch="dense", rerank=True),
        tmp_path_factory.mktemp("qwen") / "model",
    )
    entries = {
        "minilm": ModelConfig(source="sentence-transformers/all-MiniLM-L6-v2"),
        "marco": ModelConfig(source="cross-encoder/ms-marco-MiniLM-L6-v2"),
        "embed": ModelConfig(
            source=str(convert_to_embedding_model(shutil.copytree(source, directory)))
        ),
        "rerank": ModelConfig(source=str(source), task="rerank", max_model_len=1000),
        "hybrid": ModelConfig(source=str(standin()), task="embedding"),
    }
    server = start_server(standin(), entries, data_dir=tmp_path_factory.mktemp("data"))
    yield server
    server.stop()


@pytest.fixture
def batches(server, monkeypatch):
    """Gets each batch. They are small, so that a long row takes several."""
    operations, take_batch = [], pooling.PoolingProgress.take_batch

    def record_batch(request, max_tokens):
        operations.append(take_batch(request, min(max_tokens, 200)))
        return operations[-1]

    monkeypatch.setattr(pooling.PoolingProgress, "take_batch", record_batch)
    return operations


def embed_texts(server, texts, model, **options):
    response = server.openai.embeddings.create(
        input=texts, model=model, encoding_format="float", extra_body=options
    )
    return np.array([item.embedding for item in response.data])


def rerank_documents(server, documents, model, **options):
    body = {"model": model, "query": QUERY, "documents": documents} | options
    return server.http.post("/v1/rerank", json=body)


def test_pretrained_encoder_matches_sentence_transformers_alone_and_in_a_batch(server):
    vectors = embed_texts(server, [QUERY, *PASSAGES], "minilm")
    assert np.abs(vectors[1:] @ vectors[0] - EXPECTED_COSINES).max() < 1e-4
    assert np.abs(embed_texts(server, QUERY, "minilm")[0] - vectors[0]).max() < 1e-5
    client = server.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    response = client.embeddings.create(input=QUERY, model="minilm", dimensions=64)  # base64
    expected = vectors[0, :64] / np.linalg.norm(vectors[0, :64])
    assert np.abs(response.data[0].embedding - expected).max() < 1e-5
    token_ids = server.context.models.opened["minilm"].tokenizer.backend.encode(QUERY).ids
    assert response.usage.prompt_tokens == len(token_ids)
    assert (
        np.abs(embed_texts(server, [token_ids, token_ids[1:-1]], "minilm") - vectors[0]).max()
        < 1e-5
    )


def test_pretrained_cross_encoder_matches_sentence_transformers(server):
    documents = [PASSAGES[2], {"text": PASSAGES[0]}, PASSAGES[1]]
    results = rerank_documents(server, documents, "marco", return_documents=True).json()["results"]
    assert [(r["index"], r["document"]["text"]) for r in results] == list(
        zip((1, 2, 0), PASSAGES, strict=True)
    )
    scores = np.array([result["relevance_score"] for result in results])
    assert np.abs(np.log(scores / (1 - scores)) - EXPECTED_LOGITS).max() < 1e-4
    assert rerank_documents(server, documents, "marco", top_n=1).json()["results"][0]["index"] == 1
    assert len(rerank_documents(server, documents, "marco", top_n=2).json()["results"]) == 2


@pytest.mark.parametrize("name", ["embed", "hybrid"])
def test_qwen_embedding_is_the_last_state_at_the_end_token(server, standin, batches, name):
    directory = standin() if name == "hybrid" else standin(arch="dense", rerank=True)
    tokenizer, model = load_tokenizer(directory), load_reference_model(directory)
    for text, vector in zip(
        TEXTS, embed_texts(server, TEXTS, name, instruction="Find"), strict=True
    ):
        token_ids = tokenizer.encode(f"Instruct: Find\nQuery:{text}<|endoftext|>")
        state = np.array(model.model(mx.array([token_ids]))[0, -1])
        assert np.abs(vector - state / np.linalg.norm(state)).max() < 1e-5
    assert {"partial", "complete"} == {batch.stage for batch in batches}
    assert any(len({len(row.token_ids) for row in b.request.rows}) > 1 for b in batches)


def test_qwen_reranker_computes_the_query_once(server, standin, batches):
    directory = standin(arch="dense", rerank=True)
    tokenizer, model = load_tokenizer(directory), load_reference_model(directory)
    body = rerank_documents(server, TEXTS, "rerank").json()
    for result in body["results"]:
        document = TEXTS[result["index"]]
        text = f"<Instruct>: {RERANK_INSTRUCTION}\n<Query>: {QUERY}\n<Document>: {document}"
        token_ids = [
            t for part in (RERANK_PREFIX, text, RERANK_SUFFIX) for t in tokenizer.encode(part)
        ]
        yes, no = model(mx.array([token_ids]))[
            0, -1, mx.array(tokenizer.convert_tokens_to_ids(["yes", "no"]))
        ]
        assert abs(result["relevance_score"] - mx.sigmoid(yes - no).item()) < 1e-4
    assert len({result["relevance_score"] for result in body["results"]}) == len(TEXTS)
    num_computed = sum(len(row.token_ids) for batch in batches for row in batch.request.rows)
    assert body["usage"]["total_tokens"] - num_computed > 90 * (len(TEXTS) - 1)


@pytest.mark.parametrize(
    ("route", "body", "expected_message"),
    [
        ("embeddings", {"input": ["a", "word " * 300]}, "input[1] has 302 tokens"),
        ("embeddings", {"input": ["word " * 2_000_000]}, "input[0] has"),
        ("embeddings", {"input": ["a", " ", ""]}, "input[2] is empty"),
        ("embeddings", {"input": [[1], []]}, "input[1] is empty"),
        ("embeddings", {"input": []}, "at least 1 item"),
        ("embeddings", {"input": [99_000]}, "check_embedding_ctx_length"),
        ("embeddings", {"input": "a", "dimensions": 385}, "at most 384"),
        ("embeddings", {"input": "a", "model": "qwen"}, "Choose one of: minilm, embed, hybrid"),
        ("rerank", {"query": "a", "documents": ["b"]}, "The task of minilm is embedding"),
        ("rerank", {"query": " ", "documents": ["b"], "model": "marco"}, "query"),
        (
            "rerank",
            {"query": "a", "documents": ["b", "c " * 600], "model": "marco"},
            "documents[1]",
        ),
        (
            "rerank",
            {"query": "a " * 999, "documents": ["b"], "model": "rerank", "truncate": True},
            "maximum is 1000",
        ),
        ("chat/completions", {"messages": [user_message("Hi")]}, "Choose one of: qwen"),
    ],
    ids=range(13),
)
def test_invalid_input_gets_a_400_that_names_it(server, route, body, expected_message):
    response = server.http.post(f"/v1/{route}", json={"model": "minilm"} | body)
    assert response.status_code == 400 and expected_message in response.text, response.text


def test_truncation_cuts_the_end_and_control_tokens_are_escaped(server):
    (truncated,) = embed_texts(server, "word " * 254 + "other " * 99, "minilm", truncate=True)
    assert np.abs(truncated - embed_texts(server, "word " * 254, "minilm")[0]).max() < 1e-6
    escaped, spelled = embed_texts(server, ["a [SEP] b", "a [ sep ] b"], "minilm")
    assert np.abs(escaped - spelled).max() < 1e-6
    for options, num_tokens in (({"truncate": True}, 512), ({"max_tokens_per_doc": 10}, 20)):
        usage = rerank_documents(server, ["word " * 999], "marco", **options).json()["usage"]
        assert usage["total_tokens"] == num_tokens


def test_indexing_lets_a_chat_and_a_query_pass_and_stops_at_a_disconnect(server):
    messages = [user_message(generate_text(300))]
    first = server.send_chat_request(messages)
    messages += [to_history_message(first, "drop"), user_message("More")]
    body = {"model": "embed", "input": [generate_text(100, seed) for seed in range(3000)]}
    with server.open_raw_request(body, "/v1/embeddings"):
        (request,) = wait_until(lambda: list(server.scheduler.pooling.requests.values()))
        second = server.send_chat_request(messages)
        embed_texts(server, "a query", "embed")
        assert 0 < request.num_pending_tokens < sum(len(r.token_ids) for r in request.spec.rows)
    server.wait_until_idle()
    assert request.num_pending_tokens and not server.scheduler.pooling.requests
    assert second.cached_tokens == first.prompt_tokens + first.output_tokens


def test_concurrent_requests_of_any_shape_get_their_own_vectors(server):
    rng = random.Random(0)
    expected = dict(zip(TEXTS, embed_texts(server, TEXTS, "embed"), strict=True))
    inputs = [rng.choices(TEXTS, k=rng.randrange(1, 6)) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda texts: embed_texts(server, texts, "embed"), inputs))
    for texts, vectors in zip(inputs, results, strict=True):
        assert np.abs(vectors - [expected[text] for text in texts]).max() < 1e-5


def test_encoder_can_be_the_default_model_and_be_unloaded(serve):
    server = serve("sentence-transformers/all-MiniLM-L6-v2")
    assert server.http.post("/api/models/unload", json={}).json() == {"unloaded": ["qwen"]}
    assert len(server.http.post("/v1/embeddings", json={"input": "a"}).json()["data"]) == 1
    assert server.http.get("/v1/models").json()["data"][0]["task"] == "embedding"


def test_chat_does_not_wait_for_indexing_when_only_one_model_fits(serve, standin):
    entries = {"embed": ModelConfig(source=str(standin(arch="dense")), task="embedding")}
    server = serve(extra_models=entries, memory=28 * 2**20)
    texts = [generate_text(20, seed) for seed in range(400)]
    with ThreadPoolExecutor(1) as pool:
        indexing = pool.submit(embed_texts, server, texts, "embed")
        (request,) = wait_until(server.scheduler.pooling.list_admitted)
        pending = []
        server.record_steps(lambda scheduled: pending.append(request.num_pending_tokens))
        server.send_chat_request([user_message("Hi")], max_tokens=5)
        assert len(set(pending[:3])) == 1 and pending[0] > 0
    assert np.abs(indexing.result()[:3] - embed_texts(server, texts[:3], "embed")).max() < 1e-5
