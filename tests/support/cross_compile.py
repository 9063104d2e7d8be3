"""Compile each kernel to a GPU's machine code, with no GPU, and print the shared memory that it needs.

python -m tests.support.cross_compile COMPUTE_CAPABILITY HEAD_SIZE DTYPE
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from headway.policy.hardware import Hardware
from headway.policy.tiles import tokens_in_a_tile
from headway.policy.tree import Tree
from headway.policy.tree_kernel import KernelAttention
from headway.rollout.engines.paged_kernel import Reads, paged_attention, write_pages

capability, size, dtype = int(sys.argv[1]), int(sys.argv[2]), getattr(torch, sys.argv[3])
window, needs, launch = 512 if size == 256 else None, {}, triton.JITFunction.run


def compile_only(kernel, *arguments, **options):
    compiled = launch(kernel, *arguments, **options | {"warmup": True})
    assert compiled.asm["cubin"]
    needs[compiled.name] = max(needs.get(compiled.name, 0), compiled.metadata.shared)


triton.JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
)
query, key = (torch.zeros(8, heads, size, dtype=dtype, requires_grad=True) for heads in (16, 8))
attention = KernelAttention(Tree.of([range(8)]), Hardware(torch.device("cpu"), dtype))
attention(0, query, key, key, 0.1, window).sum().backward()
cache, rows = key.new_zeros(2, 4, 8, tokens_in_a_tile(size, dtype.itemsize), size), torch.arange(8)
write_pages(cache, rows, key, key)
paged_attention(query, cache, rows, Reads(*[rows] * 4), Reads(*[rows] * 4), 0.1, window)
print(json.dumps(needs))
