"""A decode step as a CUDA graph: the host writes a plan into a fixed buffer, and one launch runs every layer.

A graph has a fixed number of rows, so there is one for each of some sizes, and spare rows work on a spare page.
Letters name dimensions: S sequences, E the hidden size, Q query heads, H key heads, D a head's size.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.errors import RunFailedError
from headway.policy.module import Policy
from headway.policy.tiles import tokens_in_a_tile
from headway.rollout.engines.paged import Team
from headway.rollout.engines.paged_kernel import Reads, paged_attention, team_size, write_pages
from headway.rollout.engines.pages import Chain, Pool

_SIZES = (8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
# A row's position and slot, then its `Reads` of the prompt and of its own chain. Page 0 is the spare one.
_SPARE_ROW = (0, 0, 1, 0, 0, 0, 1, 0, 1, 0)


class FixedPool(Pool):
    """All its memory is taken at the start, because a graph holds addresses."""

    def __init__(self, policy: Policy, tokens: int) -> None:
        (heads, size), hardware = policy.key_shape, policy.hardware
        self.page_tokens = tokens_in_a_tile(size, hardware.dtype.itemsize)
        self.pages = 1 + tokens // self.page_tokens
        shape = (2, self.pages, heads, self.page_tokens, size)
        self.layers = [
            torch.empty(shape, dtype=hardware.dtype, device=hardware.device)
            for _ in range(policy.model.config.num_hidden_layers)
        ]
        self._free = list(range(1, self.pages))

    def free(self, chains: list[Chain]) -> None:
        self._free += [page for chain in chains for page in chain.pages]

    def write(self, layer: int, slots_T: Tensor, key_THD: Tensor, value_THD: Tensor) -> None:
        write_pages(self.layers[layer], slots_T, key_THD, value_THD)

    def _take_page(self, chain: Chain) -> int:
        if not self._free:  # The scheduler lets that happen only to an answer that has the cache to itself.
            raise RunFailedError(
                f"one episode of {chain.start + chain.length:,} tokens does not fit in the engine's share of the GPU; "
                "lower sampling.maxTokens, or use a smaller model"
            )
        return self._free.pop()


class GraphStep:
    def __init__(self, policy: Policy, cache_tokens: int, most_rows: int) -> None:
        self._policy = policy
        self.prompts = self.answers = FixedPool(policy, cache_tokens)
        self._team_size = team_size(policy.model.config.num_attention_heads // policy.key_shape[0])
        self._blank = np.repeat(np.array(_SPARE_ROW, np.int64)[:, None], most_rows, 1)
        self._plan = policy.hardware.upload(self._blank.copy())
        self._pages, self._ids = self._plan.new_zeros(self.prompts.pages), self._plan.new_zeros(most_rows)
        # The largest goes first, so that the others find room in the memory that it has taken.
        sizes = sorted({most_rows, *(size for size in _SIZES if size < most_rows)}, reverse=True)
        with torch.no_grad():
            self._graphs = dict(zip(sizes, capture([partial(self._forward, size) for size in sizes]), strict=True))

    def hidden_states(self, ids_S: Tensor, teams: Sequence[Team]) -> Tensor:
        rows, pages = [], [0]
        for prompt, answers in teams:
            prompt_pages, position = len(pages), prompt.length + answers[0].length - 1
            pages += prompt.pages
            for index, own in enumerate(answers):
                readers = 0 if index % self._team_size else min(self._team_size, len(answers) - index)
                of_prompt = readers, prompt_pages, prompt.length, position
                rows.append(
                    (position, self.answers.last_slot(own), *of_prompt, 1, len(pages), own.length, own.length - 1)
                )
                pages += own.pages
        plan, upload = self._blank.copy(), self._policy.hardware.upload
        plan[:, : len(rows)] = np.array(rows).T
        self._plan.copy_(upload(plan))
        self._pages[: len(pages)] = upload(np.array(pages))
        self._ids[: len(rows)] = ids_S
        return self._graphs[min(size for size in self._graphs if size >= len(rows))]()[: len(rows)]

    def _forward(self, size: int) -> Tensor:
        """It reads only the fixed buffers, and never brings a value to the host."""
        positions_S, slots_S, *reads = self._plan[:, :size]

        def attention(
            layer: int, query_SQD: Tensor, key_SHD: Tensor, value_SHD: Tensor, scale: float, window: int | None
        ) -> Tensor:
            self.answers.write(layer, slots_S, key_SHD, value_SHD)
            cache = self.answers.layers[layer]
            return paged_attention(query_SQD, cache, self._pages, Reads(*reads[:4]), Reads(*reads[4:]), scale, window)

        return self._policy.hidden_states(self._ids[:size], positions_S, attention)


def capture(passes: Sequence[Callable[[], Tensor]]) -> list[Callable[[], Tensor]]:
    """The graphs share their memory, so a result holds only until the next is replayed."""
    memory: Any = torch.cuda.graph_pool_handle()
    replays: list[Callable[[], Tensor]] = []
    gc.collect()  # An older graph that is freed during a capture would spoil it.
    for forward in passes:
        forward()  # Compiling and tuning cannot be captured.
        graph = torch.cuda.CUDAGraph()
        # Another thread may ask the device for its metrics meanwhile.
        with torch.cuda.graph(graph, memory, capture_error_mode="thread_local"):
            replays.append(partial(_replay, graph, forward()))
    return replays


def _replay(graph: torch.cuda.CUDAGraph, result: Tensor) -> Tensor:
    graph.replay()
    return result
