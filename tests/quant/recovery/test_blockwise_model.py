import pytest
import torch

from octavo.language.checkpoint import Checkpoint
from octavo.quant.graph.tracing import trace
from octavo.quant.qparams import QParams
from octavo.quant.recovery.blockwise_model import BlockwiseModel
from octavo.quant.recovery.master_weights import create_frozen_weights
from tests import tiny
from tests.quant.recovery.helpers import WINDOWS


# One limit is below the window length, and the other is between it and the batch's token count.
@pytest.mark.parametrize("max_position_embeddings", [32, 64])
@torch.no_grad()
def test_float_logits_with_dynamic_rope_match_transformers(max_position_embeddings):
    reference = tiny.build_model(
        "llama",
        max_position_embeddings=max_position_embeddings,
        rope_parameters={"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
    )
    checkpoint = Checkpoint.from_transformers(reference)
    traced = trace(checkpoint.model)
    weights = create_frozen_weights(traced, checkpoint.weights, torch.float32)
    actual = BlockwiseModel(traced, weights, QParams(), torch.float32)(WINDOWS).compute_logits()
    torch.testing.assert_close(actual, reference(WINDOWS).logits.flatten(0, 1), atol=1e-4, rtol=0)
