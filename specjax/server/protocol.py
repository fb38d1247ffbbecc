"""The bodies of requests. Their values are checked further as they become `Settings`."""

import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from specjax.server.errors import ApiError
from specjax.settings import MAX_TOP_LOGPROBS

MAX_BODY = 4 * 2**20  # In bytes.
MAX_CHOICES = 128  # Prompts times n.
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
MAX_TOOLS = 128

# They say nothing about the output.
_IGNORED = ("user", "metadata", "store", "safety_identifier", "prompt_cache_key", "request_id")
# What is not supported, with the values that would change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "typical_p": (1,),
    "include_stop_str_in_output": (False,),
    "add_generation_prompt": (True,),
    "spaces_between_special_tokens": (True,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "functions": ([],),
    "function_call": ("none",),
    "bad_words": ([],),
    "priority": (0,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "echo": (False,),
}
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Body(pydantic.BaseModel, strict=True, extra="forbid"):
    """A JSON object in which null means absent, and an unknown field is refused."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _given(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None
            and name not in _IGNORED
            and (name in cls.model_fields or value not in _NEUTRAL.get(name, ()))
        }

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Reads a request's body, or raises an `ApiError` that names the first bad field."""
        try:
            return cls.model_validate(json.loads(body))
        except pydantic.ValidationError as error:
            problems = error.errors()
            if not (path := problems[0]["loc"]):
                raise ApiError("the body must be a JSON object") from None
            if problems[0]["type"] == "extra_forbidden":
                name = ".".join(map(str, path))[:100]
                values = " or ".join(map(json.dumps, _NEUTRAL.get(name, ())))
                raise ApiError(
                    f"{name} is not supported{values and f', except as {values}'}", name
                ) from None
            # A field that takes several forms has a problem for each.
            causes = dict.fromkeys(one["msg"] for one in problems if one["loc"][0] == path[0])
            inner = [part for part in path if isinstance(part, int) or part.islower()]
            name = ".".join(map(str, inner if len(problems) == 1 else path[:1]))
            raise ApiError(f"{name}: {'; or '.join(list(causes)[:4])}", str(path[0])) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Body):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # A schema always holds.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError("response_format needs its json_schema", "response_format")
        return self.json_schema.schema_


class TextPart(Body):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"]
    content: str | list[TextPart]


class Function(Body):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "additionalProperties": False}
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class ForModel(Body):
    model: str | None = None


class Generation(ForModel):
    """What the two kinds of completion share."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Prediction | None = None
    # These are vLLM's.
    top_k: int = Field(0, ge=-1)
    min_p: float = 0.0
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    stop_token_ids: list[int] = Field([], max_length=MAX_STOPS)
    skip_special_tokens: bool = True
    structured_outputs: dict[str, Any] | None = None


class TextGeneration(Generation):
    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: Top | None = None
    echo: bool = False
    add_special_tokens: Literal[True] = True

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def top(self) -> int | None:
        """How many of the likeliest tokens are wanted, or None for no logprobs at all."""
        return self.logprobs


class ChatGeneration(Generation):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def top(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class Tokenize(ForModel):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(ForModel):
    tokens: list[Annotated[int, Field(ge=0)]]
