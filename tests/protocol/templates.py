"""Short chat templates that treat tools as each family's do, with the tokens that the family adds."""

from dataclasses import dataclass

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class Family:
    template: str
    two_calls: str  # as its models write `get(text='a}"')` and `get_more()`
    special: tuple[str, ...] = ()
    ordinary: tuple[str, ...] = ()
    parallel: bool = True
    arguments: str = r'{"text": "a}\""}'  # of the first call, in a prompt

    def save(self, tiny_folder, folder):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny_folder)
        tokenizer.add_tokens([AddedToken(text, special=True) for text in self.special], special_tokens=True)
        tokenizer.add_tokens([AddedToken(text, special=False) for text in (*self.ordinary, "<think>")])
        tokenizer.chat_template = self.template
        tokenizer.save_pretrained(folder)
        return tokenizer


def _template(calls, listing="{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}", check=""):
    turn = f"{check}<s>{{{{ m.role }}}}: {{{{ m.content }}}}{{% if m.tool_calls %}}{calls}{{% endif %}}</s>"
    return f"{listing}{{% for m in messages %}}{turn}{{% endfor %}}<s>assistant: "


def _each(call, separator=""):
    end = "{{ '' if loop.last else '" + separator + "' }}{% endfor %}"
    return "{% for call in m.tool_calls %}{% set f = call.function %}" + call + end


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('unsupported') }}{% endif %}"


_GET, _MORE = r'{"name": "get", "arguments": {"text": "a}\""}}', '{"name": "get_more", "arguments": {}}'
_TAGGED = f"<tool_call>\n{_GET}\n</tool_call>\n<tool_call>\n{_MORE}\n</tool_call>"
_HERMES = _template(_each("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\\n"))
_PARAMETERS = (
    "{% for name, value in f.arguments | items %}<parameter={{ name }}>\n{{ value }}\n</parameter>\n{% endfor %}"
)
_TEXT = '<parameter=text>\na}"\n</parameter>\n'
_NINE = _refuse("call.id | length != 9")
_WITH_ID = _NINE + '{{ (f | tojson)[:-1] }}, "id": "{{ call.id }}"}'
_LLAMA_CALL = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
_GRANITE_LISTING = "{% if tools %}<s>Use <|tool_call|> for {{ tools | tojson }}</s>{% endif %}"
_ALTERNATES = _refuse("m.role != ('user' if loop.index is odd else 'assistant')")


def tagged_call(name, parameters=""):
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


FAMILIES = {
    "qwen": Family(_HERMES, _TAGGED, ordinary=("<tool_call>", "</tool_call>")),
    "hermes without tokens": Family(_HERMES, _TAGGED),
    "qwen 3.5": Family(
        _template(_each(tagged_call("{{ f.name }}", _PARAMETERS), "\\n")),
        tagged_call("get", _TEXT) + "\n" + tagged_call("get_more"),
        ordinary=("<tool_call>", "</tool_call>"),
        arguments=_TEXT,
    ),
    "llama 3": Family(
        _template(_refuse("m.tool_calls | length > 1") + _each(_LLAMA_CALL)),
        "<|python_tag|>" + _GET.replace("arguments", "parameters"),
        special=("<|python_tag|>",),
        parallel=False,
    ),
    "mistral": Family(
        _template("[TOOL_CALLS][" + _each(_WITH_ID, ", ") + "]"), f"[TOOL_CALLS][{_GET}, {_MORE}]", ("[TOOL_CALLS]",)
    ),
    "older mistral": Family(
        _template("[TOOL_CALLS] [" + _each(_WITH_ID, ", ") + "]"), f"[TOOL_CALLS] [{_GET}, {_MORE}]", ("[TOOL_CALLS]",)
    ),
    "newer mistral": Family(
        _template(_each(_NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}")),
        r'[TOOL_CALLS]get[ARGS]{"text": "a}\""}[TOOL_CALLS]get_more[ARGS]{}',
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "granite 3": Family(_template("", _GRANITE_LISTING), f"<|tool_call|>[{_GET}, {_MORE}]", ("<|tool_call|>",)),
    "granite 3.1": Family(_template("", _GRANITE_LISTING), f"<tool_call>[{_GET}, {_MORE}]", ("<|tool_call|>",)),
    "no tools": Family(_template("", ""), _TAGGED),
    "no tools, no system role": Family(_template("", "", _ALTERNATES), _TAGGED),
}
