"""Index a directory of text and query it, through the openai SDK and through LangChain."""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

CLIENTS_PYTHON = Path(__file__).parent.parent / ".tools/clients/bin/python"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EXPECTED_FILES = {
    "How do I load another module?": "import",
    "Write a small anonymous function": "lambda",
    "Check a condition while debugging, and raise an error if it is false": "assert",
}


def query_directory(url: str, directory: Path) -> dict[str, list[str]]:
    """Runs in the clients' environment. Return the best file for each query, by client."""
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings
    from openai import OpenAI

    names, texts = zip(*((p.stem, p.read_text()) for p in directory.glob("*.txt")), strict=True)
    options = {"base_url": url, "api_key": "unused"}
    response = OpenAI(**options).embeddings.create(
        model=MODEL, input=[*texts, *EXPECTED_FILES], extra_body={"truncate": True}
    )
    vectors = [item.embedding for item in response.data]

    def find_nearest_file(query: list[float]) -> str:
        scores = [sum(map(float.__mul__, query, vector)) for vector in vectors[: len(names)]]
        return names[scores.index(max(scores))]

    embeddings = OpenAIEmbeddings(
        model=MODEL,
        check_embedding_ctx_length=False,
        model_kwargs={"extra_body": {"truncate": True}},
        **options,
    )
    store = InMemoryVectorStore.from_texts(list(texts), embeddings, ids=list(names))
    return {
        "openai": list(map(find_nearest_file, vectors[len(names) :])),
        "langchain": [store.similarity_search(query, 1)[0].id for query in EXPECTED_FILES],
    }


def main() -> None:
    from benchmarks.launch import launch_omlx_lite

    with TemporaryDirectory() as temp_path, launch_omlx_lite(Path(temp_path), MODEL) as server:
        for name, text in topics.items():
            Path(temp_path, f"{name}.txt").write_text(text)
        command = [CLIENTS_PYTHON, "-P", __file__, f"{server.client.base_url}/v1", temp_path]
        results = json.loads(subprocess.check_output(command))
    print(f"The best of {len(topics)} files for each query: {results}")
    if any(names != list(EXPECTED_FILES.values()) for names in results.values()):
        raise SystemExit(f"Expected {list(EXPECTED_FILES.values())}.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(query_directory(sys.argv[1], Path(sys.argv[2]))))
    else:
        main()
