"""What the model runner holds for one request."""

from collections.abc import Sequence

from omlx_lite.engine.request import EngineRequest
from omlx_lite.models.request_cache import RequestCache
from omlx_lite.worker.image_state import ImageState
from omlx_lite.worker.logits_processor import LogitsProcessor


class RequestState:
    def __init__(
        self, request: EngineRequest, token_ids: Sequence[int], cache: RequestCache
    ) -> None:
        self.request, self.cache = request, cache
        self.images = ImageState(request.images)
        self.num_prompt_tokens = len(request.prompt_token_ids)
        self.set_output(token_ids[self.num_prompt_tokens :])

    def set_output(self, output_token_ids: Sequence[int]) -> None:
        request = self.request
        self.token_ids = request.model.replace_image_ids(request.prompt_token_ids, request.images)
        self.token_ids += output_token_ids
        self.has_stopped = False
        params, vocab_size = self.request.sampling_params, self.request.model.vocab_size
        self.logits_processor = LogitsProcessor(
            params, self.token_ids, self.num_prompt_tokens, vocab_size
        )

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens
