"""A value for each documented request option and request field, and the shape of an answer."""

SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
GRAMMAR = 'root ::= "yes" | "no"'
MESSAGES = [{"role": "user", "content": "Hello"}]
_TOOL = {"type": "function", "function": {"name": "switch", "description": "", "parameters": SCHEMA, "strict": True}}
_CALL = {"id": "call_1", "type": "function", "function": {"name": "switch", "arguments": '{"on": true}'}}
_TOOL_CHOICE = {"type": "function", "function": {"name": "switch"}}

# The engine and the server take these alike.
OPTIONS = [
    {"temperature": 0.5},
    {"top_k": 5},
    {"top_p": 0.5},
    {"min_p": 0.1},
    {"seed": 1},
    {"repetition_penalty": 1.1},
    {"presence_penalty": 0.5},
    {"frequency_penalty": 0.5},
    {"logit_bias": {40: 1.0}},
    {"stop": "end"},
    {"stop": ["end", "halt"]},
    {"ignore_eos": True},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_object", "schema": SCHEMA}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"response_format": {"type": "regex", "regex": "[a-z]+"}},
    {"response_format": {"type": "grammar", "grammar": GRAMMAR}},
    {"medusa_choices": [[0], [1], [0, 0]]},
    {"heads_top_k": [3, 2]},
    {"acceptance": "exact"},
    {"acceptance": "typical"},
]
_FIELDS = [
    *OPTIONS,
    {"model": "any"},
    {"n": 2},
    {"top_p": None},
    {"user": "someone", "store": False, "metadata": {}},
    {"grammar": GRAMMAR},
    {"json_schema": SCHEMA},
    {"max_tokens": None, "n_predict": 4},
    {"repeat_penalty": 1.1},
    {"seed": -1},
]
CHAT_FIELDS = [
    *_FIELDS,
    {"max_tokens": None, "max_completion_tokens": 4},
    {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *MESSAGES]},
    {"messages": [*MESSAGES, {"role": "assistant", "content": "Hi", "reasoning_content": "Greet."}, *MESSAGES]},
    {
        "messages": [
            *MESSAGES,
            {"role": "assistant", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": "done"},
        ],
        "tools": [_TOOL],
    },
    *({"tools": [_TOOL], "tool_choice": choice} for choice in ("auto", "none", "required", _TOOL_CHOICE)),
    {"chat_template_kwargs": {"enable_thinking": False}},
    *({"reasoning_format": name} for name in ("auto", "deepseek", "none")),
    *({"reasoning_effort": level} for level in ("none", "high")),
]
COMPLETION_FIELDS = [
    *_FIELDS,
    *({"prompt": prompt} for prompt in ([40, 41], ["one", "two"], [[40], [41]])),
    {"echo": True, "logprobs": 1, "max_tokens": 0},
]

# Requests whose answers, between them, have every documented field.
_SHORT = {"temperature": 0, "max_tokens": 4, "token_sources": True}
CHAT_ANSWERS = [
    {**_SHORT, "messages": MESSAGES, "logprobs": True, "top_logprobs": 2},
    {
        "messages": MESSAGES,
        "temperature": 0,
        "max_tokens": 200,
        "tools": [_TOOL],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    },
]
COMPLETION_ANSWERS = [{**_SHORT, "prompt": "Hello", "logprobs": 0}]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

_NAMES = ("object", "role", "type", "finish_reason", "code")  # fields whose values are part of the interface


def shape(name, value):
    """Returns a fact for each field of a JSON value, with its type."""
    if isinstance(value, dict) and name.endswith("logprobs.top_logprobs[]"):
        return shape(f"{name}.values", list(value.values()))  # a completion's are keyed by the tokens' text
    if isinstance(value, dict):
        return {fact for key, item in value.items() for fact in shape(f"{name}.{key}", item)}
    if isinstance(value, list):
        return {fact for item in value for fact in shape(f"{name}[]", item)}
    if value is None:
        return {f"{name} exists"}
    kind = repr(value) if name.rpartition(".")[2] in _NAMES else type(value).__name__
    return {f"{name} exists", f"{name} is {kind}"}
