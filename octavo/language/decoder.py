"""The decoder of the Llama family: pre-norm layers with RMSNorm, RoPE, grouped-query attention and a gated MLP.

Hidden states are `[num_tokens, hidden_size]`, with the tokens of all sequences packed along the first dimension.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from octavo import ops
from octavo.errors import InputError, require_integers
from octavo.language import rotary
from octavo.language.layers import Network, Norm, require_multiple, require_supported, resolve_activation
from octavo.ops.step import Batch


@dataclass(frozen=True)
class DecoderOptions:
    """The settings that each architecture of the family derives from its config in its own way."""

    head_size: int
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


class HeadNorm(nn.Module):
    """RMSNorm of each head of `[num_tokens, num_heads * head_size]`."""

    def __init__(self, head_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(head_size))
        self.eps = eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.head_norm(hidden_states, self.weight, self.eps)


class Attention(nn.Module):
    """Causal attention to the last `window` keys, or to all keys if `window` is 0."""

    def __init__(self, config: PreTrainedConfig, options: DecoderOptions, window: int) -> None:
        super().__init__()
        num_heads = config.num_attention_heads
        num_kv_heads = config.num_key_value_heads
        require_multiple("num_attention_heads", num_heads, "num_key_value_heads", num_kv_heads)
        self.head_size = options.head_size
        self.window = window
        self.q_proj = nn.Linear(config.hidden_size, num_heads * self.head_size, bias=options.qkv_bias)
        self.k_proj = nn.Linear(config.hidden_size, num_kv_heads * self.head_size, bias=options.qkv_bias)
        self.v_proj = nn.Linear(config.hidden_size, num_kv_heads * self.head_size, bias=options.qkv_bias)
        self.o_proj = nn.Linear(num_heads * self.head_size, config.hidden_size, bias=options.output_bias)
        self.q_norm = HeadNorm(self.head_size, config.rms_norm_eps) if options.qk_norm else nn.Identity()
        self.k_norm = HeadNorm(self.head_size, config.rms_norm_eps) if options.qk_norm else nn.Identity()

    def forward(self, hidden_states: Tensor, angles: Tensor, spans: Tensor) -> Tensor:
        query = ops.rope(self.q_norm(self.q_proj(hidden_states)), angles, self.head_size, interleaved=False)
        key = ops.rope(self.k_norm(self.k_proj(hidden_states)), angles, self.head_size, interleaved=False)
        value = self.v_proj(hidden_states)
        return self.o_proj(ops.attention(query, key, value, spans, self.head_size, causal=True, window=self.window))


class GatedMLP(nn.Module):
    def __init__(self, config: PreTrainedConfig, options: DecoderOptions) -> None:
        super().__init__()
        self.activation = resolve_activation("hidden_act", config.hidden_act)
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=options.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=options.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=options.mlp_bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        gate = ops.activation(self.gate_proj(hidden_states), self.activation)
        return self.down_proj(gate * self.up_proj(hidden_states))


class DecoderLayer(nn.Module):
    def __init__(self, config: PreTrainedConfig, options: DecoderOptions, window: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.hidden_size, config.rms_norm_eps, is_layer_norm=False)
        self.self_attn = Attention(config, options, window)
        self.post_attention_layernorm = Norm(config.hidden_size, config.rms_norm_eps, is_layer_norm=False)
        self.mlp = GatedMLP(config, options)

    def forward(self, hidden_states: Tensor, angles: Tensor, spans: Tensor) -> Tensor:
        hidden_states = self.self_attn(self.input_layernorm(hidden_states), angles, spans) + hidden_states
        return self.mlp(self.post_attention_layernorm(hidden_states)) + hidden_states


class Decoder(nn.Module):
    def __init__(self, config: PreTrainedConfig, options: DecoderOptions, windows: list[int]) -> None:
        super().__init__()
        self.rope_parameters = rotary.read_rope_parameters(config)
        self.attention_factor = rotary.compute_attention_factor(self.rope_parameters)
        self.max_position_embeddings = config.max_position_embeddings
        frequencies = rotary.compute_scaled_frequencies(options.head_size, self.rope_parameters)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.frequencies = nn.Buffer(frequencies, persistent=False)
        self.layers = nn.ModuleList(DecoderLayer(config, options, window) for window in windows)
        self.norm = Norm(config.hidden_size, config.rms_norm_eps, is_layer_norm=False)

    def forward(self, batch: Batch) -> Tensor:
        hidden_states = self.embed_tokens(batch.tokens)
        angles = self._compute_angles(batch)
        for layer in self.layers:
            hidden_states = layer(hidden_states, angles, batch.spans)
        return self.norm(hidden_states.index_select(0, batch.outputs))

    def _compute_angles(self, batch: Batch) -> Tensor:
        frequencies: Tensor = self.frequencies
        if self.rope_parameters["rope_type"] == "dynamic":
            # transformers scales a whole prompt for the prompt's length, and each later token for its own position.
            lengths = torch.maximum(batch.positions + 1, batch.segments)
            factor = float(self.rope_parameters["factor"])
            frequencies = ops.ntk_frequencies(frequencies, lengths, factor, self.max_position_embeddings)
        return ops.rotary_angles(batch.positions, frequencies, self.attention_factor)


class DecoderForCausalLM(Network):
    """A `Decoder` and its LM head. An architecture subclasses this to supply its `DecoderOptions`."""

    head_name = "lm_head"
    embedding_name = "model.embed_tokens"
    is_causal = True
    ignored_tensors = (r"rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)",)

    def __init__(self, config: PreTrainedConfig, options: DecoderOptions) -> None:
        super().__init__()
        windows = [0] * config.num_hidden_layers
        if self.has_sliding_window:
            windows = _list_attention_windows(config, self.get_max_model_len(config))
        self.model = Decoder(config, options, windows)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, batch: Batch) -> Tensor:
        return self.lm_head(self.model(batch))

    @classmethod
    def get_max_model_len(cls, config: PreTrainedConfig) -> int:
        return rotary.compute_context_length(config.max_position_embeddings, rotary.read_rope_parameters(config))


def _list_attention_windows(config: PreTrainedConfig, max_model_len: int) -> list[int]:
    """Return each layer's sliding window, or 0 for a layer that attends to the whole context."""
    window = config.sliding_window
    require_integers(1, sliding_window=window)
    default_type = "full_attention" if window is None else "sliding_attention"
    layer_types = getattr(config, "layer_types", None) or [default_type] * config.num_hidden_layers
    if len(layer_types) != config.num_hidden_layers:
        raise InputError(f"the config has {len(layer_types)} layer_types for {config.num_hidden_layers} layers")
    for layer_type in layer_types:
        require_supported("layer_types", layer_type, ["full_attention", "sliding_attention"])
    if window is None and "sliding_attention" in layer_types:
        raise InputError("the config's layer_types has sliding_attention, but sliding_window is null or disabled")
    return [window if layer_type == "sliding_attention" and window < max_model_len else 0 for layer_type in layer_types]
