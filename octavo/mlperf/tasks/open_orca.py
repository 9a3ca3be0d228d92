"""MLPerf's Llama 2 70B benchmark: OpenOrca."""

from typing import ClassVar

from octavo.data import ID_FIELD, Field, Row
from octavo.generators.search import Decoding
from octavo.mlperf import benchmarks
from octavo.mlperf.tasks.text_generation import STORED_TOKENS_FIELD, TextGenerationTask

# MLPerf's prompt templates, verbatim.
PROMPT_TEMPLATE = "<s>[INST] {system_block}{question} [/INST]"
SYSTEM_TEMPLATE = "<<SYS>>\n{system_prompt}\n<</SYS>>\n\n"
SENTENCEPIECE_SPACE = "\u2581"  # id 29871 in Llama 2's vocabulary


class OpenOrcaTask(TextGenerationTask):
    benchmark = benchmarks.LLAMA2_70B
    sample_file = "articles.jsonl"
    fields: ClassVar = {
        "input": Field(("question", "input", "text", "context")),
        "output": Field(("output", "response"), role="reference"),
        "system_prompt": Field(("system_prompt",), required=False),
        "tok_input": STORED_TOKENS_FIELD,
        "id": ID_FIELD,
    }
    decoding = Decoding(max_new_tokens=1024, min_new_tokens=1)

    def format_prompt(self, row: Row) -> str:
        if row["input"].startswith("<s>[INST]"):  # the `input` column of MLPerf's file is already templated
            return row["input"]
        system_block = SYSTEM_TEMPLATE.format(system_prompt=row["system_prompt"]) if row["system_prompt"] else ""
        return PROMPT_TEMPLATE.format(system_block=system_block, question=row["input"])

    def encode_prompts(self, prompts: list[str]) -> list[list[int]]:
        """Encode as MLPerf does: the tokenizer's BOS precedes the template's, and a space token ends the prompt.

        Llama 2 starts every response with that token. A vocabulary that lacks it gets no suffix.
        """
        space_id = self.tokenizer.get_vocab().get(SENTENCEPIECE_SPACE)
        suffix = [] if space_id is None else [space_id]
        return [tokens + suffix for tokens in super().encode_prompts(prompts)]
