"""Turns a request's prompt into exactly the token ids that the model should see."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.checkpoints import Tokenizer
from specjax.checkpoints.chat import Chat
from specjax.engine.request import Request, valid_text
from specjax.errors import InputError
from specjax.options.fields import is_list_of, is_whole

MAX_CHARACTERS_PER_TOKEN = 32  # Tokenising a vast text, only to refuse it, would take minutes.
FOR_CHATS = ("system", "tools", "chat_template_kwargs", "continue_final_message")


def chat_of(request: Request) -> Chat | None:
    """Returns what goes into the chat template, or None for a prompt that is used as it is."""
    prompt: Any = request.prompt
    settings = request.settings
    given = [name for name in FOR_CHATS if vars(settings)[name]]
    if isinstance(prompt, str):
        if not (settings.chat or given):
            return None
        prompt = [{"role": "user", "content": prompt}]
    elif not isinstance(prompt[0], Mapping):
        if given:
            raise InputError(f"{given[0]} needs text or messages, and its prompt is token ids")
        return None
    if settings.system:
        if prompt[0]["role"] == "system":
            raise InputError("it has a system message, and the setting system too; give one")
        prompt = [{"role": "system", "content": settings.system}, *prompt]
    if (prompt[-1]["role"] == "assistant") != settings.continue_final_message:
        raise InputError(
            "continue_final_message needs messages that end with the assistant's"
            if settings.continue_final_message
            else "its messages end with the assistant's own answer; remove that one, or set "
            "continue_final_message to go on with it"
        )
    tools, variables = settings.tools or "null", settings.chat_template_kwargs or "{}"
    continues = settings.continue_final_message
    return Chat(prompt, json.loads(str(tools)), continues, json.loads(str(variables)))


def token_ids(
    request: Request, chat: Chat | None, tokenizer: Tokenizer | None, context: int
) -> list[int]:
    """Tokenizes a request's prompt, or its `chat`, for a model of that `context` length."""
    prompt: Any = request.prompt
    if chat is None and not isinstance(prompt, str):
        return list(prompt)
    if tokenizer is None:
        raise InputError("the target has no tokenizer; name one, or give token ids (prompt_tokens)")
    texts = [prompt] if chat is None else [one.get("content") or "" for one in chat.messages]
    if (length := sum(map(len, texts))) > MAX_CHARACTERS_PER_TOKEN * context:
        raise InputError(
            f"its {length} characters are far beyond the target's context of {context} tokens; "
            "shorten it"
        )
    for text in texts:
        valid_text(text)
    if chat is not None:
        return tokenizer.encode_chat(chat)
    return tokenizer.encode(before_indent(prompt, tokenizer) if request.before_indent else prompt)


def before_indent(code: str, tokenizer: Tokenizer) -> str:
    """Ends the code between two tokens of the text that goes on with an indented line.

    SmolLM2 joins a newline to the indent after it, so a last newline would say that the function
    is over. Llama 3 and Qwen2 join it to the quotes before it, so without it the prompt would end
    on the token that opens a docstring.
    """
    code = code.removesuffix("\n")
    ended, continued = tokenizer.encode(f"{code}\n"), tokenizer.encode(f"{code}\n    return")
    return f"{code}\n" if continued[: len(ended)] == ended else code


def continuation_ids(
    text: str | Sequence[int], tokenizer: Tokenizer | None, after: str | None
) -> list[int]:
    """Tokenizes text with no start or end token, as it would be after any text `after`."""
    if not isinstance(text, str):
        if not is_list_of(is_whole, text):
            raise InputError(f"what is scored must be text or token ids, not {str(text)[:80]!r}")
        return list(map(int, text))
    if tokenizer is None:
        raise InputError("the target has no tokenizer; name one, or give token ids")
    if after is not None:
        first, both = tokenizer.encode(after), tokenizer.encode(after + valid_text(text))
        if both[: len(first)] == first:
            return both[len(first) :]
    ids, around = tokenizer.encode(valid_text(text)), tokenizer.encode("")
    starts = next((n for n in range(len(around), 0, -1) if ids[:n] == around[:n]), 0)
    return ids[starts : len(ids) - len(around) + starts]
