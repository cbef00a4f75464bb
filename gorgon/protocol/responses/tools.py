"""The kinds of tool, each of which the model sees as a function."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, SerializeAsAny, StrictBool, StrictStr

from gorgon.protocol.fields import Fields, InvalidField
from gorgon.protocol.request import MAX_TOOLS, Function, FunctionName, Tool
from gorgon.protocol.responses.objects import by_type

CUSTOM_ARGUMENT = "input"  # a custom tool is a function of this one string
TOOL_SEARCH = "tool_search"

# Codex lists these unasked, so they are left out. Any other hosted tool was set up on purpose, and is refused.
_OPTIONAL_HOSTED = (
    *("web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11"),
    "image_generation",
)


class FunctionTool(Fields):
    type: Literal["function"]
    name: FunctionName
    description: StrictStr | None = None
    parameters: dict[str, Any] | None = None
    strict: StrictBool = False

    def function(self) -> Function:
        return Function(name=self.name, description=self.description, parameters=self.parameters, strict=self.strict)


class FreeText(Fields):
    type: Literal["text"]


class InputGrammar(Fields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: StrictStr


class CustomTool(Fields):
    type: Literal["custom"]
    name: FunctionName
    description: StrictStr | None = None
    format: Annotated[
        SerializeAsAny[Fields], by_type({"text": FreeText, "grammar": InputGrammar}, "give 'text' or 'grammar'")
    ] = FreeText(type="text")

    def function(self) -> Function:
        text = {"type": "string"}
        lines = [self.description or "", f"Give the tool's whole input as the string `{CUSTOM_ARGUMENT}`."]
        if isinstance(grammar := self.format, InputGrammar):
            lines.append(f"It must match this {grammar.syntax} grammar:\n{grammar.definition}")
            if grammar.syntax == "regex":
                text["pattern"] = f"^(?:{grammar.definition})$"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: text},
            "required": [CUSTOM_ARGUMENT],
            "additionalProperties": False,
        }
        return Function(name=self.name, description="\n".join(lines).lstrip(), parameters=parameters, strict=False)


class ToolSearch(Fields):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: StrictStr | None = None
    parameters: dict[str, Any] | None = None

    def function(self) -> Function:
        return Function(name=TOOL_SEARCH, description=self.description, parameters=self.parameters, strict=False)


class HostedTool(Fields):
    type: StrictStr


_CALLABLE: dict[str, type[Fields]] = {"function": FunctionTool, "custom": CustomTool}
_CURE = "Gorgon has no such tool, so leave it out or offer it as a function"


class Namespace(Fields):
    type: Literal["namespace"]
    name: FunctionName
    description: StrictStr = ""
    tools: list[Annotated[SerializeAsAny[FunctionTool | CustomTool], by_type(_CALLABLE, _CURE)]]


_TOOLS = _CALLABLE | {"namespace": Namespace, TOOL_SEARCH: ToolSearch} | dict.fromkeys(_OPTIONAL_HOSTED, HostedTool)
AnyTool = Annotated[SerializeAsAny[Fields], by_type(_TOOLS, _CURE)]


class ChosenTool(Fields):
    type: StrictStr
    name: StrictStr | None = None
    namespace: StrictStr | None = None


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field(max_length=MAX_TOOLS)


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it, and the function that stands for it."""

    type: str
    name: str
    namespace: str | None
    tool: Tool


class Toolbox:
    """The tools that the model is offered."""

    def __init__(self, listed: Sequence[Fields], loaded: Iterable[Fields]) -> None:
        """`listed` is the request's `tools`. `loaded` comes from items of the input, which may repeat a tool."""
        callees = list(_callees(listed))
        self._callees = {callee.tool.function.name: callee for callee in callees}
        if len(self._callees) < len(callees):
            raise InvalidField("tools", "two tools have the same name; rename one")
        self._callees |= {callee.tool.function.name: callee for callee in _callees(loaded)}
        if len(self._callees) > MAX_TOOLS:
            raise InvalidField("tools", f"there are {len(self._callees)} tools in all; give at most {MAX_TOOLS}")
        self.tools = [callee.tool for callee in self._callees.values()]

    def __getitem__(self, function_name: str) -> Callee:
        return self._callees[function_name]

    def function_names(self, chosen: ChosenTool) -> list[str]:
        """Returns the functions that an entry of `tool_choice` stands for."""
        if chosen.type in _OPTIONAL_HOSTED:
            return []
        if chosen.type == TOOL_SEARCH:
            return [TOOL_SEARCH] if TOOL_SEARCH in self._callees else []
        if chosen.type not in _TOOLS:
            raise InvalidField("tool_choice", f"tool_choice names a tool of type {chosen.type[:40]!r}; {_CURE}")
        if chosen.name is None:
            raise InvalidField("tool_choice", f"tool_choice has a {chosen.type} tool without a name; add it")
        name = function_name(chosen.name, chosen.namespace)
        if chosen.type == "namespace":
            members = [member for member, callee in self._callees.items() if callee.namespace == name]
        else:  # a tool in a namespace may be chosen by its bare name
            members = [member for member, callee in self._callees.items() if callee.name == name]
        return members if members and name not in self._callees else [name]


def is_offered(tool: Fields) -> bool:
    """Whether the model sees the tool. A search on the server has nothing to find, as no tool is deferred."""
    return not (isinstance(tool, HostedTool) or (isinstance(tool, ToolSearch) and tool.execution == "server"))


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def _callees(tools: Iterable[Fields]) -> Iterator[Callee]:
    for tool in filter(is_offered, tools):
        if isinstance(tool, Namespace):
            for number, member in enumerate(tool.tools):
                function = member.function()
                function.name = function_name(member.name, tool.name)
                if number == 0 and tool.description:  # once is enough, and it may be pages long
                    function.description = f"{tool.description}\n\n{function.description or ''}".rstrip()
                yield Callee(member.type, member.name, tool.name, _tool(function))
        elif isinstance(tool, FunctionTool | CustomTool | ToolSearch):
            function = tool.function()
            yield Callee(tool.type, function.name, None, _tool(function))


def _tool(function: Function) -> Tool:
    return Tool.model_construct(function=function)  # validating it again would lose `strict`, which is not dumped
