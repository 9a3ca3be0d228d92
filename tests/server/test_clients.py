"""The `openai` client and lm-eval's `local-completions` backend work against the server."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from octavo.data import SAMPLE_DIRECTORY
from tests import tiny
from tests.support.lm_eval_tasks import assert_same_responses, evaluate_tasks, write_tasks
from tests.support.oracles import generate_reference_tokens

openai = pytest.importorskip("openai")
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a river."}]


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def tokenizer(chat_checkpoint):
    return AutoTokenizer.from_pretrained(chat_checkpoint)


def test_chat_matches_transformers_whole_and_streamed(client, tokenizer, model):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=True)["input_ids"]
    expected_tokens = generate_reference_tokens(tiny.build_model("llama"), prompt, max_new_tokens=12)
    expected_text = tokenizer.decode(expected_tokens)
    assert model.generate(MESSAGES, max_new_tokens=12)["outputs"][0]["tokens"] == expected_tokens

    (served_model,) = client.models.list()
    options = {"model": served_model.id, "messages": MESSAGES, "temperature": 0, "max_completion_tokens": 12}
    response = client.chat.completions.create(**options, logprobs=True, top_logprobs=2)
    (choice,) = response.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected_text, "length")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(prompt), 12)
    assert all(token.logprob == token.top_logprobs[0].logprob for token in choice.logprobs.content)

    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        events = [event for event in stream if event.type == "content.delta"]
    assert "".join(event.delta for event in events) == expected_text
    assert stream.current_completion_snapshot.choices[0].message.role == "assistant"
    assert stream.current_completion_snapshot.usage == response.usage


def test_batched_seeded_completions_match_the_offline_generator(client, model):
    prompts = ["The town", "A glacier forms"]
    options = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "stop": ["e"]}
    expected = model.generate(prompts, max_new_tokens=10, **options)["outputs"]
    choices = client.completions.create(model="any", prompt=prompts, max_tokens=10, n=2, **options).choices
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    assert [choice.text for choice in choices[::2]] == [output["text"] for output in expected]
    assert [choice.finish_reason for choice in choices[::2]] == [output["finish_reason"] for output in expected]
    assert [choice.text for choice in choices[::2]] != [choice.text for choice in choices[1::2]]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echoed_logprobs_match_transformers(max_tokens, client, tokenizer):
    reference = tiny.build_model("llama")
    text = "The town council met"
    tokens = tokenizer(text).input_ids
    if max_tokens:
        tokens += generate_reference_tokens(reference, tokens, max_new_tokens=max_tokens)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0].log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    options = {"max_tokens": max_tokens, "echo": True, "logprobs": 1, "temperature": 0}
    (choice,) = client.completions.create(model="any", prompt=text, **options).choices
    assert choice.text == tokenizer.decode(tokens)
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)
    assert text[choice.logprobs.text_offset[2] :].startswith(choice.logprobs.tokens[2])


def test_unsupported_parameter_is_rejected_by_name(client):
    with pytest.raises(openai.BadRequestError) as error_info:
        client.chat.completions.create(model="any", messages=MESSAGES, presence_penalty=0.5)
    assert error_info.value.param == "presence_penalty"


@pytest.mark.slow
def test_local_completions_backend_matches_the_adapter(server, model, chat_checkpoint, tmp_path):
    pytest.importorskip("lm_eval")
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from octavo.integrations.lm_eval import OctavoLM

    lines = (SAMPLE_DIRECTORY / "articles.jsonl").read_text().splitlines()[:4]
    write_tasks(tmp_path, [json.loads(line)["input"][:300] for line in lines])
    backend = LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions",
        tokenizer_backend="huggingface",
        model=str(chat_checkpoint),
        batch_size=3,
    )
    assert_same_responses(evaluate_tasks(backend, tmp_path), evaluate_tasks(OctavoLM(model), tmp_path))
