"""A stand-in checkpoint, for timing: a real model's shape, random weights, and answers of a chosen mean length.

The end token gets a fixed probability, so lengths have the long tail of real rollouts. It says nothing about learning.
"""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

_QWEN3 = {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
_SMOL = {"num_hidden_layers": 4, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
SHAPES: dict[str, dict[str, Any]] = {
    "4-layer": _SMOL | {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152},
    "0.6b": _QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151936},
    "1.7b": _QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151936},
}


@torch.no_grad()
def write_standin(shape: str, mean_length: int, tokenizer_name: str, folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(tokenizer_name)
    end = tokenizer.eos_token_id
    config = Qwen3Config(
        **SHAPES[shape], tie_word_embeddings=False, eos_token_id=end, pad_token_id=tokenizer.pad_token_id
    )
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
        probe = torch.randint(config.vocab_size, (4, 256 if on_gpu else 32))

    # Channel 0 passes through every layer unchanged, and only the end token's logit reads it.
    model.model.embed_tokens.weight[:, 0] = 256
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = 0
        layer.mlp.down_proj.weight[0] = 0
    head = model.lm_head.weight
    head[:, 0] = 0
    head[end] = 0
    hidden = model.model(probe).last_hidden_state
    rest = model.lm_head(hidden).float().logsumexp(-1).mean()
    head[end, 0] = (rest - math.log(mean_length - 1)) / hidden[..., 0].float().mean()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
