"""The environment variables that a service starts with, locally and in a pod, unless the user sets them."""

# By default glibc hands each large tensor back to the kernel, and the next one is faulted in again, page by page.
_ONE_HEAP = ("mmap_max=0", f"trim_threshold={1 << 36}", "arena_max=1", "hugetlb=1")
# A small piece that is cached keeps the freed tensors on either side of it from joining, so the heap would grow.
_NO_SMALL_CACHES = ("tcache_count=0", "mxfast=0")

DEFAULT_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    # oneDNN and torch each keep the kernels of the last 1,024 shapes, and packs seldom repeat theirs.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    "LRU_CACHE_CAPACITY": "128",
    "GRPC_VERBOSITY": "ERROR",
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _ONE_HEAP + _NO_SMALL_CACHES),
}
