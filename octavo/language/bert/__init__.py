"""BERT for question answering, sequence and token classification, and sentence embeddings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import BertConfig

from octavo.language import sentence_transformers
from octavo.language.bert import heads
from octavo.language.registry import Architecture

ARCHITECTURE = Architecture(
    model_class=heads.BertForQuestionAnswering,
    config_class=BertConfig,
    checkpoint_class="BertForQuestionAnswering",
    default_benchmark="bert",
    directory=Path(__file__).parent,
)
SEQUENCE_CLASSIFICATION = ARCHITECTURE._replace(
    model_class=heads.BertForSequenceClassification,
    checkpoint_class="BertForSequenceClassification",
    default_benchmark="sequence-classification",
)
TOKEN_CLASSIFICATION = ARCHITECTURE._replace(
    model_class=heads.BertForTokenClassification,
    checkpoint_class="BertForTokenClassification",
    default_benchmark="token-classification",
)
SENTENCE_EMBEDDING = ARCHITECTURE._replace(
    model_class=heads.BertForSentenceEmbedding,
    checkpoint_class="BertModel",
    default_benchmark="sentence-embedding",
)


def select_architecture(config: Mapping[str, Any]) -> Architecture:
    """Select the head that `architectures` names, or else by the pooling. MLPerf's BERT has neither."""
    for architecture in (ARCHITECTURE, SEQUENCE_CLASSIFICATION, TOKEN_CLASSIFICATION):
        if architecture.checkpoint_class in (config.get("architectures") or ()):
            return architecture
    return SENTENCE_EMBEDDING if config.get(sentence_transformers.CONFIG_KEY) else ARCHITECTURE
