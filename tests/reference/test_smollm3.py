"""SmolLM3-3B against transformers. In float32 each takes 13 GB, so they are loaded in turn."""

import gc

import pytest

import specjax
from tests.reference.test_transformers import (
    assert_same_logits,
    generate,
    load_reference,
    transformers,
)

pytestmark = pytest.mark.full_size
NAME = "HuggingFaceTB/SmolLM3-3B"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string."]


def test_its_logits_and_greedy_tokens_equal_those_of_transformers(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(NAME), load_reference(NAME)
    options = {"add_generation_prompt": True, "enable_thinking": False}
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, **options)["input_ids"] for chat in chats]
    prompts.append(tokenizer("Es war einmal ein kleines Dorf am").input_ids)
    expected = [generate(reference, prompt, 16) for prompt in prompts]
    del reference
    gc.collect()

    engine = specjax.load(NAME, "lookup", k=3, dtype="float32")
    assert_same_logits(engine.target, prompts, expected)
    done = engine.generate(prompts, max_new_tokens=16)
    assert [one.tokens for one in done] == [tokens for tokens, _ in expected]
