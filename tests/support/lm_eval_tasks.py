"""lm-eval task files over local documents: multiple choice, rolling perplexity and generation."""

import json

import yaml

TASK_NAMES = ["local_choice", "local_perplexity", "local_generation"]


def write_tasks(directory, texts, *, context_words=20, max_new_tokens=8):
    """Each document asks for the words that follow the start of its text, against those of three other texts."""
    word_lists = [text.split() for text in texts]
    endings = [" ".join(words[context_words : context_words + 6]) for words in word_lists]
    documents = [
        {
            "text": text,
            "context": " ".join(words[:context_words]),
            "choices": [endings[(index + offset) % len(texts)] for offset in range(4)],
            "ending": endings[index],
        }
        for index, (text, words) in enumerate(zip(texts, word_lists))
    ]
    data_file = directory / "documents.jsonl"
    data_file.write_text("\n".join(map(json.dumps, documents)))
    task_configs = [
        {
            "output_type": "multiple_choice",
            "doc_to_text": "context",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
        },
        {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": "bits_per_byte"}],
        },
        {
            "output_type": "generate_until",
            "doc_to_text": "context",
            "doc_to_target": "ending",
            "generation_kwargs": {"until": [".", "ing"], "max_gen_toks": max_new_tokens, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    ]
    dataset_kwargs = {"data_files": {"test": str(data_file)}, "cache_dir": str(directory / "cache")}
    source = {"dataset_path": "json", "dataset_kwargs": dataset_kwargs, "test_split": "test"}
    for name, config in zip(TASK_NAMES, task_configs):
        (directory / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | source | config))
    return directory


def evaluate_tasks(model, directory, task_names=TASK_NAMES):
    """Return lm-eval's report, with the model's response to every request."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    task_manager = TaskManager(include_path=str(directory), include_defaults=False)
    return simple_evaluate(model, tasks=task_names, task_manager=task_manager, bootstrap_iters=0)


def assert_same_responses(report, expected_report):
    from pytest import approx
    from torch.utils._pytree import tree_leaves

    for name, expected_samples in expected_report["samples"].items():
        responses = tree_leaves([sample["resps"] for sample in report["samples"][name]])
        expected = tree_leaves([sample["resps"] for sample in expected_samples])
        assert responses == [approx(value, rel=1e-5) if isinstance(value, float) else value for value in expected]
