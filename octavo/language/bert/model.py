"""The BERT encoder: post-norm layers with absolute position embeddings."""

from torch import Tensor, nn
from transformers import BertConfig

from octavo import ops
from octavo.errors import require_integers
from octavo.language.layers import Network, Norm, require_multiple, require_supported, resolve_activation
from octavo.ops.step import Batch

NUM_SEGMENTS = 2  # the two texts of a pair


class Embeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.LayerNorm = Norm(config.hidden_size, config.layer_norm_eps, is_layer_norm=True)

    def forward(self, batch: Batch) -> Tensor:
        embeddings = self.word_embeddings(batch.tokens) + self.token_type_embeddings(batch.segments)
        return self.LayerNorm(embeddings + self.position_embeddings(batch.positions))


class SelfAttention(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.head_size = config.hidden_size // config.num_attention_heads
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden_states: Tensor, spans: Tensor) -> Tensor:
        query = self.query(hidden_states)
        key = self.key(hidden_states)
        value = self.value(hidden_states)
        return ops.attention(query, key, value, spans, self.head_size, causal=False)


class Intermediate(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.activation = resolve_activation("hidden_act", config.hidden_act)
        self.dense = nn.Linear(config.hidden_size, config.intermediate_size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.activation(self.dense(hidden_states), self.activation)


class ResidualOutput(nn.Module):
    """The end of a sublayer: projection to `hidden_size`, residual addition and LayerNorm."""

    def __init__(self, config: BertConfig, in_features: int) -> None:
        super().__init__()
        self.dense = nn.Linear(in_features, config.hidden_size)
        self.LayerNorm = Norm(config.hidden_size, config.layer_norm_eps, is_layer_norm=True)

    def forward(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(hidden_states) + residual)


class EncoderLayer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.attention = nn.ModuleDict(
            {"self": SelfAttention(config), "output": ResidualOutput(config, config.hidden_size)}
        )
        self.intermediate = Intermediate(config)
        self.output = ResidualOutput(config, config.intermediate_size)

    def forward(self, hidden_states: Tensor, spans: Tensor) -> Tensor:
        attention_output = self.attention["self"](hidden_states, spans)
        hidden_states = self.attention["output"](attention_output, hidden_states)
        return self.output(self.intermediate(hidden_states), hidden_states)


class Encoder(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(EncoderLayer(config) for _ in range(config.num_hidden_layers))

    def forward(self, hidden_states: Tensor, spans: Tensor) -> Tensor:
        for layer in self.layer:
            hidden_states = layer(hidden_states, spans)
        return hidden_states


class Pooler(nn.Module):
    """The dense layer that precedes a sequence classifier."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.activation(self.dense(hidden_states), "tanh")


class Bert(Network):
    """The encoder that the classes in `heads` complete."""

    embedding_name = "bert.embeddings.word_embeddings"
    is_causal = False
    ignored_tensors = (
        r"embeddings\.(position_ids|token_type_ids)",
        r"pooler\.dense\.(weight|bias)",  # unless the head has a pooler
        r"cls\.(predictions|seq_relationship)\..+",  # the pre-training heads
    )

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        position_embedding_type = getattr(config, "position_embedding_type", "absolute")
        require_supported("position_embedding_type", position_embedding_type, ["absolute"])
        require_supported("is_decoder", config.is_decoder, [False])
        require_supported("add_cross_attention", config.add_cross_attention, [False])
        require_integers(NUM_SEGMENTS, type_vocab_size=config.type_vocab_size)
        require_multiple("hidden_size", config.hidden_size, "num_attention_heads", config.num_attention_heads)
        self.bert = nn.ModuleDict({"embeddings": Embeddings(config), "encoder": Encoder(config)})

    def apply_head(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def forward(self, batch: Batch) -> Tensor:
        embeddings = self.bert["embeddings"](batch)
        hidden_states = self.bert["encoder"](embeddings, batch.spans)
        return self.apply_head(hidden_states).index_select(0, batch.outputs)
