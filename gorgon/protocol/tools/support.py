"""What a model's chat template knows of tools, and the spellings that models use besides the template's own."""

import re
import weakref
from collections.abc import Sequence
from dataclasses import replace

from gorgon.protocol.request import Function
from gorgon.protocol.tools.derivation import derive_format
from gorgon.protocol.tools.enforceable import enforceable_functions
from gorgon.protocol.tools.formats import HERMES, ID, NAME, STRAY, CallFormat, ToolSupport
from gorgon.protocol.tools.parameters import parameters_of
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.runtime.text.turn_layout import TurnLayout, turn_layout
from gorgon.runtime.text.turn_probe import NAMES, TurnProbe

_DESCRIBED = ToolSupport(replace(HERMES, invented_result="<tool_response>"), lists_tools=False, writes_calls=False)
_ID_MEMBER = re.compile(rf',\s*"\w+":\s*"{ID}"')
_TYPE_MEMBER = '"type": "function", '

_found: weakref.WeakKeyDictionary[Tokenizer, ToolSupport] = weakref.WeakKeyDictionary()


def tool_support(tokenizer: Tokenizer, functions: Sequence[Function]) -> ToolSupport:
    if tokenizer not in _found:
        _found[tokenizer] = _probe(TurnProbe(tokenizer), turn_layout(tokenizer))
    support = _found[tokenizer]
    if support.format.tags and None in map(parameters_of, enforceable_functions(functions)):
        return _DESCRIBED
    return support


def _probe(probe: TurnProbe, layout: TurnLayout) -> ToolSupport:
    lists_tools = NAMES[0] in probe.listing
    if call_format := derive_format(probe, layout):
        call_format = _with_channel_first(probe, layout, _with_free_json(_with_optional_ids(probe, call_format)))
        return ToolSupport(call_format, lists_tools, writes_calls=True)
    if lists_tools and (call_format := _announced(probe)):
        return ToolSupport(call_format, lists_tools, writes_calls=False)
    return _DESCRIBED


def _announced(probe: TurnProbe) -> CallFormat | None:
    """Returns the format that a template asks for in words, though it cannot write a call."""
    atoms = probe.atoms(probe.listing)
    tags = [atom for atom in atoms if probe.is_tag(atom) and "call" in atom and atom not in probe.plain_prompt]
    if HERMES.markers[0] in tags and HERMES.heads[0].removeprefix(NAME).strip('", ') in probe.listing:
        return HERMES
    if len(set(tags)) != 1:
        return None
    # A lone token comes before a JSON list. Such models also write the usual tag in its place.
    markers = tuple(dict.fromkeys((tags[0], *HERMES.markers)))
    start = HERMES.opening.lstrip()
    return CallFormat(markers, markers, "[" + start, HERMES.heads, ("}",), ", " + start, "]")


def _with_optional_ids(probe: TurnProbe, call_format: CallFormat) -> CallFormat:
    """Lets an id be left out where it is a field of its own, since a server usually adds it afterwards."""

    def spellings(text: str) -> tuple[str, ...]:
        before, _, after = text.partition(ID)
        *rest, label = probe.atoms(before) or [""]
        return _unique(text, "".join(rest) + after if after and probe.is_tag(label) else _ID_MEMBER.sub("", text))

    return replace(call_format, heads=spellings(call_format.heads[0]), tails=spellings(call_format.tails[0]))


def _with_free_json(call_format: CallFormat) -> CallFormat:
    """Where a call is bare JSON, no marker cues the spelling, so models drop the spaces or add a `type`."""
    if not call_format.looks_like_json:
        return call_format

    def spacings(*texts: str) -> tuple[str, ...]:
        return _unique(*texts, *(re.sub(r"(?<=[:,]) ", "", text) for text in texts))

    [marker] = call_format.markers
    typed = marker if '"type"' in marker else marker.replace("{", "{" + _TYPE_MEMBER, 1)
    return replace(
        call_format,
        markers=spacings(marker, typed),
        heads=spacings(*call_format.heads),
        tails=spacings(*call_format.tails),
        notation=replace(call_format.notation, padding=call_format.notation.padding or " ?"),
    )


def _with_channel_first(probe: TurnProbe, layout: TurnLayout, call_format: CallFormat) -> CallFormat:
    """Where a call's header names a recipient and then a channel, models also write the two the other way round."""
    channel_token = "".join(probe.atoms(layout.content_start)[:1])
    header = re.fullmatch(rf"{NAME}({re.escape(channel_token)}\w+)(.*?)(<[^<]+>)", call_format.heads[0])
    if not (header and probe.is_tag(channel_token)):
        return call_format
    channel, content_type, end = header.groups()
    content_type = content_type.replace(" ", " " + STRAY)
    heads = (NAME + channel + content_type + end, NAME + content_type + end, NAME + end)
    return replace(call_format, markers=(*call_format.markers, f"{channel} {call_format.markers[0]}"), heads=heads)


def _unique(*texts: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
