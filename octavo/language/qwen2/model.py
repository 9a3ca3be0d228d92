"""Qwen2 and Qwen2.5: the Llama decoder with biases on the Q, K and V projections."""

from transformers import Qwen2Config

from octavo.language.decoder import DecoderForCausalLM, DecoderOptions


class Qwen2(DecoderForCausalLM):
    has_sliding_window = True

    def __init__(self, config: Qwen2Config) -> None:
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        super().__init__(config, DecoderOptions(head_size=head_size, qkv_bias=True))
