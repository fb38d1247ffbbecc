"""From a request's body to the rows that the scheduler takes."""

import dataclasses
from typing import Any

from specjax.checkpoints import ByteTokenizer, Tokenizer
from specjax.checkpoints.generation_config import GenerationConfig
from specjax.checkpoints.hub_tokenizer import HubTokenizer
from specjax.engine import Engine, Request
from specjax.engine.detokenizer import IncrementalDetokenizer
from specjax.engine.request import as_requests
from specjax.engine.tokenizing import TokenizedRequest, samples_of
from specjax.errors import InputError
from specjax.server.errors import ApiError
from specjax.server.protocol import ChatGeneration, Generation, TextGeneration
from specjax.server.tools import ToolCalling
from specjax.settings import Settings

_SAME_NAME = (
    *("temperature", "top_p", "min_p", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
Given = dict[str, tuple[str, Any]]  # By a setting's name: the body's field for it, and its value.


class RequestReader:
    """Checks and tokenizes requests for one engine. Any thread may use it.

    Attributes:
        tokenizer: The target's tokenizer.
        tokenizer_info: The names of its main special tokens, and its chat template.
    """

    def __init__(self, engine: Engine, max_new_tokens: int) -> None:
        if engine.tokenizer is None:
            raise InputError("a server needs a tokenizer, and the target has none; name one")
        self.tokenizer, self.tokenizer_info = engine.tokenizer, _described(engine.tokenizer)
        defaults = GenerationConfig(
            {"max_new_tokens": max_new_tokens, **engine.generation_config.fields}
        )
        self._engine = engine
        self._rows = dataclasses.replace(engine.request_tokenizer, generation_config=defaults)

    def tool_calling(self, body: Generation) -> ToolCalling | None:
        """Returns how the answer may call tools, or None if it may not."""
        if not isinstance(body, ChatGeneration) or body.tool_choice == "none":
            return None
        if not body.tools and body.tool_choice == "auto":
            return None
        template = str(self.tokenizer_info["chat_template"])
        return ToolCalling(body, template, self.tokenizer.special_tokens())

    def rows(
        self, body: ChatGeneration | TextGeneration, calling: ToolCalling | None
    ) -> list[TokenizedRequest]:
        """Returns a row for each choice. They have the seeds that `generate` would give them."""
        if self._rows.speech:  # It would take a client's text for the path of a file here.
            raise ApiError("a speech model answers at /v1/audio/transcriptions", "model")
        given = self._sampling(body) | _guidance(body, calling)
        given["top_logprobs"] = "logprobs", body.top or 0
        if isinstance(body, ChatGeneration):
            field, prompts = "messages", [self._conversation(body)]
            given |= _for_template(body)
        else:
            field, prompts = "prompt", body.prompts
            if body.echo and body.top is not None and self._engine.target.is_encoder_decoder:
                raise ApiError("echo with logprobs needs a decoder-only model", "echo")
        settings = _settings(given)
        try:
            rows = list(self._rows.tokenize_all(as_requests(prompts, settings)))
        except InputError as error:
            raise _about_a_prompt(str(error), field, given) from None
        return [sample for row in rows for sample in samples_of(row, body.n)]

    def detokenizer(self, row: TokenizedRequest) -> IncrementalDetokenizer | None:
        """Returns one that gives the row's text, with no regard for its stop strings."""
        return self._rows.detokenizer(row, stops=False)

    def _sampling(self, body: Generation) -> Given:
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        given: Given = {name: (name, getattr(body, name)) for name in _SAME_NAME} | {
            "max_new_tokens": ("max_tokens", body.max_tokens),
            "min_new_tokens": ("min_tokens", body.min_tokens),
            "top_k": ("top_k", max(body.top_k, 0)),
            "seed": ("seed", None if body.seed is None else body.seed % 2**63),
            "stop": ("stop", [stop for stop in stops if stop] or None),
            "keep_special_tokens": ("skip_special_tokens", not body.skip_special_tokens),
        }
        if body.ignore_eos or body.stop_token_ids:
            turn_end = self.tokenizer.end_token if isinstance(body, ChatGeneration) else None
            own = () if body.ignore_eos else {*self._engine.end_tokens, turn_end} - {None}
            given["end_tokens"] = "stop_token_ids", [*own, *body.stop_token_ids]
        return given

    def _conversation(self, body: ChatGeneration) -> Any:
        messages = [
            {name: value for name, value in message.items() if value is not None}
            | ({"role": "system"} if message.get("role") == "developer" else {})
            | ({"content": ""} if message.get("tool_calls") and not message.get("content") else {})
            for message in body.messages
        ]
        has_template = self.tokenizer_info["chat_template"] or type(self.tokenizer) is ByteTokenizer
        if has_template or not self._engine.target.is_encoder_decoder:
            return messages
        if [message.get("role") for message in messages] != ["user"]:
            raise ApiError("this model has no chat template; send one user's message", "messages")
        plain: Any = Request(messages).prompt
        return plain[0]["content"]


def _for_template(body: ChatGeneration) -> Given:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    if body.add_generation_prompt == body.continue_final_message:
        name = "add_generation_prompt"
        raise ApiError(f"{name} must be the opposite of continue_final_message", name)
    given: Given = {
        "tools": ("tools", [tool.model_dump(exclude_unset=True) for tool in body.tools]),
        "chat_template_kwargs": ("chat_template_kwargs", body.chat_template_kwargs),
        "continue_final_message": ("continue_final_message", body.continue_final_message),
    }
    if body.max_completion_tokens is not None:
        given["max_new_tokens"] = "max_completion_tokens", body.max_completion_tokens
    return given


def _guidance(body: Generation, calling: ToolCalling | None) -> Given:
    structures: dict[str, Any] = {}
    if body.structured_outputs:
        structure = {kind: one for kind, one in body.structured_outputs.items() if one is not None}
        is_object = structure == {"json_object": True}
        structures["structured_outputs"] = {"json": {"type": "object"}} if is_object else structure
    if calling:
        structures["tools"] = calling.grammar and {"grammar": calling.grammar}
    elif (schema := body.response_format.wanted_schema()) is not None:
        structures["response_format"] = {"json": schema}
    if len(structures) > 1:
        raise ApiError(f"{' and '.join(structures)} cannot be used together", min(structures))
    given: Given = {"structured_outputs": structures.popitem()} if structures else {}
    if body.prediction:
        content = body.prediction.content
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        given["predicted_output"] = "prediction", text
    return given


def _settings(given: Given) -> Settings:
    try:
        return Settings(**{name: value for name, (_, value) in given.items()})
    except InputError as error:
        name, _, rest = str(error).partition(" ")
        raise ApiError(f"{given[name][0]} {rest}", given[name][0]) from None


def _about_a_prompt(message: str, field: str, given: Given) -> ApiError:
    """Puts the protocol's names into a message of the engine's."""
    for name in ("structured_outputs", "chat_template_kwargs", "tools"):
        field = given[name][0] if name in given and name in message else field
    for name, (spelt, _) in given.items():
        message = message.replace(name, spelt) if "_" in name else message
    return ApiError(
        message, field, code="context_length_exceeded" if "context" in message else None
    )


def _described(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, HubTokenizer):
        return tokenizer.describe()
    end = None if tokenizer.end_token is None else tokenizer.decode_all([tokenizer.end_token])
    return {"eos_token": end, "bos_token": None, "pad_token": None, "chat_template": None}
