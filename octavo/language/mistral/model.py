"""Mistral: the Llama decoder with sliding-window attention."""

from transformers import MistralConfig

from octavo.language.decoder import DecoderForCausalLM, DecoderOptions


class Mistral(DecoderForCausalLM):
    has_sliding_window = True

    def __init__(self, config: MistralConfig) -> None:
        super().__init__(config, DecoderOptions(head_size=config.head_dim))
