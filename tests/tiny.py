"""Tiny random transformers models, and tokenizers trained on the bundled sample data."""

import functools
import json

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from torch.nn.utils.rnn import pad_sequence

from octavo.data import SAMPLE_DIRECTORY, read_corpus

ARCHITECTURES = ("bert", "gptj", "llama")
# Models that only their own tests build, because every entry of ARCHITECTURES runs through the whole suite.
OTHER_DECODERS = {"qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM", "mistral": "MistralForCausalLM"}
BERT_HEADS = {
    "bert": "BertForQuestionAnswering",
    "sequence-classification": "BertForSequenceClassification",
    "token-classification": "BertForTokenClassification",
    "sentence-embedding": "BertModel",
}
VOCAB_SIZE = 1024
EOS_TOKEN_ID = 0
IGNORED_LABEL = -100
EMBEDDING_MAX_LENGTH = 48
BERT_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def build_model(architecture, **config_overrides):
    torch.manual_seed(0)
    config = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.06, "bos_token_id": 0, "eos_token_id": EOS_TOKEN_ID}
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    if architecture in BERT_HEADS:
        model_class = getattr(transformers, BERT_HEADS[architecture])
        config |= sizes
    elif architecture in OTHER_DECODERS:
        model_class = getattr(transformers, OTHER_DECODERS[architecture])
        config |= sizes | {"num_key_value_heads": 2, "max_position_embeddings": 4096}
    elif architecture == "gptj":
        model_class = transformers.GPTJForCausalLM
        config |= {"n_embd": 128, "n_layer": 2, "n_head": 4, "rotary_dim": 16}
    else:
        model_class = transformers.LlamaForCausalLM
        config |= sizes
        config |= {"num_key_value_heads": 2, "max_position_embeddings": 4096, "rope_parameters": dict(LLAMA3_ROPE)}
    model = model_class(model_class.config_class(**config | config_overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norm weights of 1 and biases of 0 would hide a missing operation
                parameter += torch.randn_like(parameter) * 0.1
    return model.eval()


@functools.cache
def build_tokenizer(causal):
    """Build a byte-level BPE tokenizer for a decoder, or a WordPiece tokenizer for BERT."""
    text = read_corpus(SAMPLE_DIRECTORY / "articles.jsonl")
    if causal:
        trainer = ByteLevelBPETokenizer()
        trainer.train_from_iterator([text], VOCAB_SIZE, special_tokens=["<end>"], show_progress=False)
        return transformers.PreTrainedTokenizerFast(tokenizer_object=trainer._tokenizer, eos_token="<end>")
    characters = "abcdefghijklmnopqrstuvwxyz0123456789.,'-?"
    character_tokens = [prefix + character for prefix in ("", "##") for character in characters]
    words = filter(str.isalpha, text.lower().split())
    tokens = list(dict.fromkeys([*BERT_SPECIAL_TOKENS, *character_tokens, *words]))[:VOCAB_SIZE]
    return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})


def save_checkpoint(model, directory, **save_options):
    model.save_pretrained(directory, **save_options)
    build_tokenizer(model.can_generate()).save_pretrained(directory)
    return directory


def save_embedding_modules(directory, pooling_config, module_names=("Transformer", "Pooling", "Normalize")):
    """Write the files of sentence-transformers that make a BERT checkpoint an embedding model."""
    modules = [
        {"path": f"{index}_{name}" if index else "", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(module_names)
    ]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling").mkdir(exist_ok=True)
    (directory / "1_Pooling" / "config.json").write_text(json.dumps(pooling_config))
    (directory / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": EMBEDDING_MAX_LENGTH}))
    return directory


def save_encoder(head, directory, **config_overrides):
    """Save a BERT with one of BERT_HEADS. An embedding model gets mean pooling and normalization."""
    save_checkpoint(build_model(head, **config_overrides), directory)
    if head == "sentence-embedding":
        save_embedding_modules(directory, {"pooling_mode_mean_tokens": True})
    return directory


def sample_prompts(*lengths, seed=0):
    """Draw one list of token ids for each length, without special tokens."""
    generator = torch.Generator().manual_seed(seed)
    first_id = len(BERT_SPECIAL_TOKENS)
    return [torch.randint(first_id, VOCAB_SIZE, (length,), generator=generator).tolist() for length in lengths]


def train_decoder(model, pairs, steps, batch):
    """Train a decoder on (prompt, completion) pairs of token lists, with EOS after each completion."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        input_rows = []
        label_rows = []
        for index in torch.randperm(len(pairs))[:batch]:
            prompt, completion = pairs[index]
            input_rows.append(torch.tensor([*prompt, *completion, EOS_TOKEN_ID]))
            label_rows.append(torch.tensor([IGNORED_LABEL] * len(prompt) + [*completion, EOS_TOKEN_ID]))
        input_ids = pad_sequence(input_rows, batch_first=True)
        labels = pad_sequence(label_rows, batch_first=True, padding_value=IGNORED_LABEL)
        optimizer.zero_grad()
        model(input_ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1)
        optimizer.step()
        scheduler.step()
    return model
