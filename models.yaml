# The models that `omlx-lite serve` offers. Each downloads and loads when it is first asked for.
# With no `default:` line, a Mac starts with qwen3.5-4b and any other machine with smollm2-135m.
# docs/settings.md lists every key. The sampling values are those of each model's card.
models:
  qwen3.5-4b:
    source: mlx-community/Qwen3.5-4B-4bit
    draft_model: mlx-community/Qwen3.5-4B-MTP-4bit
    sampling: {temperature: 1.0, top_p: 0.95, top_k: 20, presence_penalty: 1.5}
    non_thinking_sampling: {temperature: 0.7, top_p: 0.8}
  qwen3.6-35b-a3b:
    source: mlx-community/Qwen3.6-35B-A3B-4bit
    draft_model: mlx-community/Qwen3.6-35B-A3B-MTP-4bit
    sampling: {temperature: 1.0, top_p: 0.95, top_k: 20, presence_penalty: 1.5}
    non_thinking_sampling: {temperature: 0.7, top_p: 0.8}
  qwen3.8-27b:
    source: mlx-community/Qwen3.8-27B-4bit
    draft_model: mlx-community/Qwen3.8-27B-MTP-4bit
    sampling: {temperature: 1.0, top_p: 0.95, top_k: 20}
    non_thinking_sampling: {temperature: 0.7, top_p: 0.8, presence_penalty: 1.5}
  smollm2-135m:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  qwen3-embedding-0.6b:
    source: mlx-community/Qwen3-Embedding-0.6B-4bit-DWQ
    task: embedding
  qwen3-reranker-0.6b:
    source: mlx-community/Qwen3-Reranker-0.6B-4bit
    task: rerank
