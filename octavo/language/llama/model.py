"""Llama 2 and 3."""

from transformers import LlamaConfig

from octavo.language.decoder import DecoderForCausalLM, DecoderOptions


class Llama(DecoderForCausalLM):
    def __init__(self, config: LlamaConfig) -> None:
        options = DecoderOptions(
            head_size=config.head_dim,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            mlp_bias=config.mlp_bias,
        )
        super().__init__(config, options)
