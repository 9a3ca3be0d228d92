"""GPT-J: attention and MLP in parallel on one LayerNorm, with RoPE on the first `rotary_dim` channels of each head."""

from torch import Tensor, nn
from transformers import GPTJConfig

from octavo import ops
from octavo.language.layers import Network, Norm, require_multiple, require_supported, resolve_activation
from octavo.language.rotary import compute_rotary_frequencies
from octavo.ops.step import Batch

ROPE_THETA = 10_000
DEFAULT_MLP_RATIO = 4


class Attention(nn.Module):
    def __init__(self, config: GPTJConfig) -> None:
        super().__init__()
        self.head_size = config.n_embd // config.n_head
        self.q_proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.k_proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.v_proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.out_proj = nn.Linear(config.n_embd, config.n_embd, bias=False)

    def forward(self, hidden_states: Tensor, angles: Tensor, spans: Tensor) -> Tensor:
        query = ops.rope(self.q_proj(hidden_states), angles, self.head_size, interleaved=True)
        key = ops.rope(self.k_proj(hidden_states), angles, self.head_size, interleaved=True)
        value = self.v_proj(hidden_states)
        return self.out_proj(ops.attention(query, key, value, spans, self.head_size, causal=True))


class MLP(nn.Module):
    def __init__(self, config: GPTJConfig) -> None:
        super().__init__()
        intermediate_size = config.n_inner or DEFAULT_MLP_RATIO * config.n_embd
        self.activation = resolve_activation("activation_function", config.activation_function)
        self.fc_in = nn.Linear(config.n_embd, intermediate_size)
        self.fc_out = nn.Linear(intermediate_size, config.n_embd)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.fc_out(ops.activation(self.fc_in(hidden_states), self.activation))


class DecoderLayer(nn.Module):
    def __init__(self, config: GPTJConfig) -> None:
        super().__init__()
        self.ln_1 = Norm(config.n_embd, config.layer_norm_epsilon, is_layer_norm=True)
        self.attn = Attention(config)
        self.mlp = MLP(config)

    def forward(self, hidden_states: Tensor, angles: Tensor, spans: Tensor) -> Tensor:
        normalized = self.ln_1(hidden_states)
        hidden_states = self.attn(normalized, angles, spans) + hidden_states
        return self.mlp(normalized) + hidden_states


class Decoder(nn.Module):
    def __init__(self, config: GPTJConfig) -> None:
        super().__init__()
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.frequencies = nn.Buffer(compute_rotary_frequencies(config.rotary_dim, ROPE_THETA), persistent=False)
        self.h = nn.ModuleList(DecoderLayer(config) for _ in range(config.n_layer))
        self.ln_f = Norm(config.n_embd, config.layer_norm_epsilon, is_layer_norm=True)

    def forward(self, batch: Batch) -> Tensor:
        hidden_states = self.wte(batch.tokens)
        angles = ops.rotary_angles(batch.positions, self.frequencies)
        for layer in self.h:
            hidden_states = layer(hidden_states, angles, batch.spans)
        return self.ln_f(hidden_states.index_select(0, batch.outputs))


class GPTJ(Network):
    head_name = "lm_head"
    embedding_name = "transformer.wte"
    is_causal = True
    ignored_tensors = (r"attn\.(bias|masked_bias|embed_positions)",)  # the causal mask and the sinusoid table

    def __init__(self, config: GPTJConfig) -> None:
        super().__init__()
        require_multiple("n_embd", config.n_embd, "n_head", config.n_head)
        head_size = config.n_embd // config.n_head
        require_supported("rotary_dim", config.rotary_dim, range(2, head_size + 1, 2))
        require_supported("rope_theta", getattr(config, "rope_theta", ROPE_THETA), [ROPE_THETA])
        require_supported("rope_scaling", getattr(config, "rope_parameters", None) or None, [None])
        self.transformer = Decoder(config)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size)

    def forward(self, batch: Batch) -> Tensor:
        return self.lm_head(self.transformer(batch))
