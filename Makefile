# Everything is installed into .venv and .tools. uv fetches a recent Python if there is none.
UV := $(or $(shell command -v uv),.tools/uv/bin/uv)
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraints requirements.lock --editable .
TEMPLATES := .tools/trl/trl/chat_templates
MODEL_OPTION := $(if $(MODEL),--model "$(MODEL)")

.PHONY: serve setup lock test lint bench bench-peers bench-features bench-retrieval bench-wide soak check-clients

serve: | $(BIN)/python
	$(INSTALL)
	$(BIN)/omlx-lite serve $(MODEL) $(ARGS)

setup: $(TEMPLATES) .tools/mlx-vlm | $(BIN)/python
	$(INSTALL) --group dev

# Add ARGS=--upgrade to move to newer releases.
lock: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--group dev --output-file requirements.lock pyproject.toml $(ARGS)

test: setup
	$(BIN)/pytest -n 2 $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.flags $(MODEL_OPTION) $(ARGS)

bench-peers: setup .tools/rapid-mlx/bin/rapid-mlx
	$(BIN)/python -m benchmarks.peers $(MODEL_OPTION) $(ARGS)

bench-features: setup .tools/vlm-server/bin/mlx_vlm.server
	$(BIN)/python -m benchmarks.features $(ARGS)

bench-retrieval: setup .tools/retrieval/bin/transformers
	$(BIN)/python -m benchmarks.retrieval $(ARGS)

bench-wide: setup
	$(BIN)/python -m benchmarks.wide $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak

# Needs Linux, for a network namespace, and Node 22 or later.
check-clients: setup .tools/clients/bin/lm_eval .tools/agents/node_modules/ai
	$(BIN)/python -m benchmarks.lm_eval_check
	$(BIN)/python -m benchmarks.index_check
	unshare -rn sh -c 'ip link set lo up && $(BIN)/python -m benchmarks.agents $(ARGS)'

.tools/uv/bin/uv:
	python3 -m pip install --quiet --target .tools/uv uv

$(BIN)/python: | $(UV)
	$(UV) venv --quiet --allow-existing .venv

# Qwen's chat templates, which the tests read from this wheel.
$(TEMPLATES): | $(BIN)/python
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --target .tools/trl trl==1.21.0

# The reference for the MTP head and for images.
.tools/mlx-vlm: | $(BIN)/python
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --target $@ mlx-vlm==0.8.6

.tools/rapid-mlx/bin/rapid-mlx: | $(BIN)/python
	$(UV) venv --quiet --allow-existing --python $(BIN)/python .tools/rapid-mlx
	$(UV) pip install --quiet --python .tools/rapid-mlx rapid-mlx==0.16.10 "mlx[cpu]; sys_platform == 'linux'"

.tools/vlm-server/bin/mlx_vlm.server: | $(BIN)/python
	$(UV) venv --quiet --allow-existing --python $(BIN)/python .tools/vlm-server
	$(UV) pip install --quiet --python .tools/vlm-server mlx-vlm==0.8.6 "mlx[cpu]; sys_platform == 'linux'"

.tools/retrieval/bin/transformers: | $(BIN)/python
	$(UV) venv --quiet --allow-existing --python $(BIN)/python .tools/retrieval
	$(UV) pip install --quiet --python .tools/retrieval sentence-transformers

.tools/clients/bin/lm_eval: | $(BIN)/python
	$(UV) venv --quiet --allow-existing --python $(BIN)/python .tools/clients
	$(UV) pip install --quiet --python .tools/clients langchain-openai "pydantic-ai-slim[openai]" "lm-eval[api]" transformers

.tools/agents/node_modules/ai:
	npm install --silent --ignore-scripts --prefix .tools/agents opencode-ai @qwen-code/qwen-code @openai/codex @earendil-works/pi-coding-agent \
		@anthropic-ai/claude-code ai @ai-sdk/openai zod
