from dataclasses import replace

import pytest

from octavo.generators.search import Decoding
from octavo.perf.workloads import WORKLOADS, LogNormalLengths

TINY_SHAPES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


@pytest.fixture
def tiny_workloads():
    """The CPU workloads with tiny models and short prompts, by architecture."""
    decoder = WORKLOADS["smollm2-cpu"]
    encoder = WORKLOADS["bert-large-cpu"]
    return {
        "llama": replace(
            decoder,
            config=decoder.config | TINY_SHAPES | {"num_attention_heads": 4, "num_key_value_heads": 2},
            lengths=LogNormalLengths.create_constant(40),
            decoding=Decoding(max_new_tokens=5),
        ),
        "bert": replace(
            encoder,
            config=encoder.config | TINY_SHAPES | {"num_attention_heads": 4},
            lengths=LogNormalLengths.create_constant(40),
        ),
    }
