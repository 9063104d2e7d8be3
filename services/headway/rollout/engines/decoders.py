"""Which decoder a model and a device get, and of what size."""

from headway.policy.module import Policy
from headway.rollout.engines.eager_step import EagerStep
from headway.rollout.engines.job import Decoder
from headway.rollout.engines.paged import PagedDecoder
from headway.rollout.engines.plain import PlainDecoder

# Past this many rows a matrix product is no faster for each row, and more would only delay the oldest groups.
MOST_ROWS = {"cpu": 128, "cuda": 1024}
PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}


def make_decoder(policy: Policy, cache_tokens: int) -> Decoder:
    if not policy.is_fast:
        return PlainDecoder(policy)
    if not policy.hardware.kernels:
        return PagedDecoder(policy, EagerStep(policy))
    from headway.rollout.engines.graph_step import GraphStep  # Only a GPU's torch comes with Triton.

    policy.compile_layers()
    return PagedDecoder(policy, GraphStep(policy, cache_tokens, MOST_ROWS[policy.hardware.device.type]))


def tokens_that_fit(policy: Policy, cache_bytes: int) -> int:
    layers, (heads, size) = policy.model.config.get_text_config().num_hidden_layers, policy.key_shape
    itemsize, is_fixed = policy.hardware.dtype.itemsize, policy.is_fast and policy.hardware.kernels
    # A cache that is not set aside at the start grows by copying, so it takes more than it holds. Its keys are wider.
    pair_bytes = 2 * itemsize if is_fixed else 1.5 * (4 + itemsize)
    return int(cache_bytes / (layers * heads * size * pair_bytes))
