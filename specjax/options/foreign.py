"""What transformers, vLLM and the OpenAI API call our options, and those of theirs that we lack."""

# The same setting under another name. A row of a file may use either name.
SYNONYMS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "max_gen_len": "max_new_tokens",
    "max_gen_toks": "max_new_tokens",
    "n_predict": "max_new_tokens",
    "num_predict": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "stop_words": "stop",
    "stops": "stop",
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "eos_token_id": "end_tokens",
    "system_prompt": "system",
    "system_message": "system",
    "system_instruction": "system",
}

# Settings with no exact equal here: what to do instead, and the values that would change nothing.
UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "do_sample": ("set temperature above 0 to sample, or to 0 for greedy decoding", ()),
    "temp": ("use temperature", ()),  # These two may well be a data set's own columns.
    "until": ("use stop", ()),
    "max_length": ("use max_new_tokens, which does not count the prompt", ()),
    "min_length": ("use min_new_tokens, which does not count the prompt", (0,)),
    "n": ("use engine.sample, or --num-samples", (1,)),
    "num_return_sequences": ("use engine.sample, or --num-samples", (1,)),
    "num_samples": ("use engine.sample, or --num-samples", (1,)),
    "best_of": ("use engine.sample, or --num-samples, and choose by the logprobs", (1,)),
    "num_beams": ("there is no beam search", (1,)),
    "use_beam_search": ("there is no beam search", (False,)),
    "length_penalty": ("there is no beam search", (1,)),
    "enable_thinking": ("put it in chat_template_kwargs", ()),
    "chat_template": ("the template is the tokenizer's own", ()),
    "ignore_eos": ("use end_tokens=[]", (False,)),
    "stop_token_ids": ("use end_tokens, and list the model's own too", ([],)),
    "bad_words": ("use bad_words_ids", ([],)),
    "skip_special_tokens": ("use keep_special_tokens", (True,)),
    "add_generation_prompt": ("use continue_final_message", (True,)),
    "logprobs": ("every completion has them, and --logprobs prints them", (False,)),
    "typical_p": ("there is no typical sampling", (1,)),
    "response_format": ("use structured_outputs", ({"type": "text"},)),
    "tool_choice": ("the model decides whether to call one of the tools", ("auto",)),
    "functions": ("use tools", ()),
}

_LOADING = {
    "assistant_model": "draft",
    "speculative_model": "draft",
    "num_assistant_tokens": "k",
    "num_speculative_tokens": "k",
    "torch_dtype": "dtype",
    "quantization": "quantize",
    "load_in_8bit": 'quantize="int8"',
    "load_in_4bit": 'quantize="int4"',
    "max_num_seqs": "batch_size",
    "enable_prefix_caching": "prefix_cache_mb",
    "tensor_parallel_size": 'mesh="model=N"',
    "data_parallel_size": 'mesh="data=N"',
    "device_map": "mesh",
    "prompt_lookup_num_tokens": 'draft="lookup"',
    "speculative_config": "draft and k",
    "revision": "a name such as NAME@REVISION",
}


def advice_for(name: str) -> str | None:
    """Says what to use in place of another library's option, if `name` is one."""
    if name in _LOADING:
        return f"give load {_LOADING[name]}"
    if name in SYNONYMS:
        return f"use {SYNONYMS[name]}"
    return UNSUPPORTED[name][0] if name in UNSUPPORTED else None
