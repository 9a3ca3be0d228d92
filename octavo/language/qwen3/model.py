"""Qwen3's dense models: the Llama decoder with RMSNorm on each query and key head."""

from transformers import Qwen3Config

from octavo.language.decoder import DecoderForCausalLM, DecoderOptions


class Qwen3(DecoderForCausalLM):
    has_sliding_window = True

    def __init__(self, config: Qwen3Config) -> None:
        options = DecoderOptions(
            head_size=config.head_dim,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
        )
        super().__init__(config, options)
