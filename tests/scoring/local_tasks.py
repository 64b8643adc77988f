"""Small tasks in the harness's own format, tokenizers that need no download, and log-likelihoods worked out by hand."""

import json

import tokenizers
import torch
import transformers

QUESTIONS = [
    {"question": "The sky is", "choices": ["sky-blue", "red", "a fish"], "answer": 1},
    {"question": "Zwölf Bären essen", "choices": ["Öl", "süßen Honig", "Nägel"], "answer": 1},
    {"question": "猫は", "choices": ["飛ぶ", "鳴く", "🙂"], "answer": 1},
    {"question": "After a long walk over the hills the dog was", "choices": ["wet", "green", "a cat"], "answer": 0},
    {"question": "Tea", "choices": ["is", "is best when it has stood for four whole minutes", "no"], "answer": 2},
    {"question": "One and one", "choices": ["six", "two", "ten"], "answer": 1},
    {"question": "Fish can", "choices": ["read", "sing", "swim"], "answer": 2},
    {"question": "Ice is", "choices": ["hot", "cold", "wet"], "answer": 1},
]
TEXTS = ["A short one.", "Größere Übungen für naïve Leser: 猫 und 🙂, " * 2, "x", "The dog was tired after the walk."]
PROMPTS = {"doc_to_text": "{{question}}"}
CHOOSING = PROMPTS | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
KINDS = {
    "choice": (QUESTIONS, CHOOSING | {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}),
    "ending": (QUESTIONS, PROMPTS | {"output_type": "loglikelihood", "doc_to_target": " {{choices[answer]}}"}),
    "text": (
        [{"text": text} for text in TEXTS],
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
    ),
    "writing": (QUESTIONS, PROMPTS | {"output_type": "generate_until", "doc_to_target": "{{written}}"}),
}


def write_task(folder, kind, name=None, documents=None, **changes):
    """Write a task and its documents, and return the task's file. JSON is YAML too."""
    own_documents, settings = KINDS[kind]
    name = name or kind
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in documents or own_documents), "utf-8")
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(task | settings | changes))
    return path


def small_tokenizer(adds_bos=False):
    """Byte-pair encoding, learned from the tasks' own text, in which 0 ends a text and 1 may start one."""
    texts = [f"{row['question']} {choice}" for row in QUESTIONS for choice in row["choices"]]
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator(texts + TEXTS, 300, show_progress=False, special_tokens=["<end>", "<start>"])
    inner = tokenizers.Tokenizer.from_str(pairs.to_str())
    if adds_bos:
        inner.post_processor = tokenizers.processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", 1)])
    special = {"eos_token": "<end>", "bos_token": "<start>" if adds_bos else None}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def as_bytes(text):
    return list(text.encode())


@torch.no_grad()
def next_logits(model, ids):
    output = model(torch.tensor([ids]))
    return getattr(output, "logits", output)[0, -1].double()


def loglikelihood(model, before, scored, context):
    """One pass for each token. A token sees what fits beside the rest of its stretch of `context` scored tokens."""
    ids, total = before + scored, 0.0
    for index, token in enumerate(scored):
        end_of_stretch = len(before) + min(len(scored), (index // context + 1) * context)
        seen = ids[max(0, end_of_stretch - 1 - context) : len(before) + index]
        total += next_logits(model, seen).log_softmax(-1)[token].item()
    return total


def of_choice(model, row, choice, context, encode=as_bytes):
    question, whole = encode(row["question"]), encode(f"{row['question']} {row['choices'][choice]}")
    return loglikelihood(model, question, whole[len(question) :], context)


def greedy(model, ids, n_new):
    for _ in range(n_new):
        ids = [*ids, int(next_logits(model, ids).argmax())]
    return ids[-n_new:]
