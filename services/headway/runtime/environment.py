"""The environment variables that a service starts with, locally and in a pod, unless the user sets them."""

DEFAULT_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_VERBOSITY": "ERROR",
    # By default glibc hands each large tensor back to the kernel, and the next one is faulted in again, page by page.
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}" for setting in ("mmap_max=0", f"trim_threshold={1 << 36}", "arena_max=1", "hugetlb=1")
    ),
}
