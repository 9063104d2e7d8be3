"""Tiny models with random weights, and a byte-level tokenizer for them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BOS, END, TURN = 0, 1, 2
VOCABULARY = 259
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAST = {
    "llama": _SHAPE | {"tie_word_embeddings": True},
    "mistral": _SHAPE | {"sliding_window": 7},
    "qwen2": _SHAPE | _WINDOW | {"use_sliding_window": True},
    "qwen3": _SHAPE | _WINDOW | {"use_sliding_window": True, "head_dim": 16},
    "gemma3_text": _SHAPE | _WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 9},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "scale_attn_by_inverse_layer_idx": True},
}
PLAIN = {
    "granite": _SHAPE | {"logits_scaling": 4.0, "attention_multiplier": 0.2, "embedding_multiplier": 3.0},
    "gemma2": _SHAPE | _WINDOW | {"head_dim": 16, "final_logit_softcapping": 2.0},
    "qwen3_5_text": _SHAPE
    | {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def tokenizer(template=TEMPLATE):
    """It adds a BOS, its template writes one, and its pad token is its end token."""
    specials = ["<|bos|>", "<|end|>", "<|turn|>"]
    vocabulary = {token: index for index, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    core.add_special_tokens(specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|bos|>", eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def write_model(folder, kind="llama", template=TEMPLATE, seed=0, **settings):
    torch.manual_seed(seed)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": END, "pad_token_id": END}
    # Weights this large make a wrong position or mask change the logits by far more than rounding does.
    config = AutoConfig.for_model(kind, **((FAST | PLAIN)[kind] | tokens | {"initializer_range": 0.2} | settings))
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith(".bias"):  # They start as zeros, which would hide a path that drops them.
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder
