"""When a request's images are encoded. The prefix cache keeps the result, so that is once."""

from omlx_lite.cache.eviction import compute_priority
from omlx_lite.cache.prefix_cache import CacheEntry, PrefixCache
from omlx_lite.engine.request import Request
from omlx_lite.engine.step import EncodeImage, LoadImage, Operation
from omlx_lite.engine.token_budget import TokenBudget


class ImagePolicy:
    def __init__(
        self, cache: PrefixCache, budget: TokenBudget, operations: list[Operation]
    ) -> None:
        """Its method appends to `operations`, which are those of the next step."""
        self._cache, self._budget, self._operations = cache, budget, operations

    def schedule_images(
        self, request: Request, num_tokens: int, is_shared: bool, now_ns: int
    ) -> int:
        """Prepare the images in a chunk. Return how many of its tokens this step can compute.

        The tower gets the same token budget as a prefill, so a large image is encoded a few blocks
        at a time, between the steps of other requests.
        """
        if not (num_tokens and request.spec.images and (tower := request.model.tower)):
            return num_tokens
        budget = self._budget.shared if is_shared else self._budget.exclusive
        budget = self._budget.prefill_ahead if request.spec.is_prefill_ahead else budget
        num_work_left = full_work = budget * tower.num_blocks  # in tokens times blocks
        start, priority = (
            request.num_computed_tokens,
            compute_priority(now_ns, request.spec.is_multi_turn),
        )
        for index, span in enumerate(request.spec.images):
            num_done, size = request.encoded_blocks.get(index, 0), span.image.num_tokens
            if (
                span.end <= start
                or span.start >= start + num_tokens
                or num_done == tower.num_blocks
            ):
                continue
            if (key := request.get_image_key(span.image)) in self._cache:
                self._cache.touch_entries({key: priority})
                self._operations.append(LoadImage(request.id, index, key))
                request.encoded_blocks[index] = tower.num_blocks
                continue
            num_blocks = max(num_work_left // size, int(num_work_left == full_work))
            end = request.encoded_blocks[index] = min(num_done + num_blocks, tower.num_blocks)
            num_work_left -= (end - num_done) * size
            if end > num_done:
                self._operations.append(EncodeImage(request.id, index, key, num_done, end))
            if end < tower.num_blocks:
                return max(span.start - start, 0)
            entry = CacheEntry(key, tower.get_feature_spec(size).features.num_bytes, priority)
            self._operations += self._cache.insert_entries([entry], request.id)
        return num_tokens
