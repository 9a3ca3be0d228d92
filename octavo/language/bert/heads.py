"""BERT's task heads.

Each computes a row for every token, and `Network.pool` reduces a sequence's rows afterwards. All heads therefore share
one step contract, at the cost of a classifier's two small layers running on rows that are discarded.
"""

from torch import Tensor, nn
from transformers import BertConfig

from octavo.language import sentence_transformers
from octavo.language.bert.model import Bert, Pooler
from octavo.language.pooling import Pooling

NUM_SPAN_LOGITS = 2  # answer start and answer end


class BertForQuestionAnswering(Bert):
    head_name = "qa_outputs"
    output_type = "span"

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.qa_outputs = nn.Linear(config.hidden_size, NUM_SPAN_LOGITS)

    def apply_head(self, hidden_states: Tensor) -> Tensor:
        return self.qa_outputs(hidden_states)


class BertForTokenClassification(Bert):
    head_name = "classifier"
    output_type = "classes"

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)

    def apply_head(self, hidden_states: Tensor) -> Tensor:
        return self.classifier(hidden_states)


class BertForSequenceClassification(Bert):
    head_name = "classifier"
    output_type = "classes"
    pooling = Pooling(modes=("cls",))

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.bert["pooler"] = Pooler(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)

    def apply_head(self, hidden_states: Tensor) -> Tensor:
        return self.classifier(self.bert["pooler"](hidden_states))


class BertForSentenceEmbedding(Bert):
    head_name = ""
    output_type = "embedding"

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        settings: sentence_transformers.EmbeddingSettings = getattr(config, sentence_transformers.CONFIG_KEY)
        self.pooling = Pooling(modes=tuple(settings["pooling_modes"]), normalize=settings["normalize"])
