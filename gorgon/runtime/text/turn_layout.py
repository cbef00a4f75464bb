"""The markers around a model's thought and its content, derived from what its chat template renders."""

import re
import weakref
from dataclasses import dataclass, replace

from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.runtime.text.turn_probe import CONTENT, NAMES, THOUGHT, TurnProbe

_THOUGHT_TOKEN = re.compile(r"([<\[])([\w:]*(?:think|thought)[\w:]*[>\]])", re.IGNORECASE)


@dataclass(frozen=True)
class TurnLayout:
    """An answer is: thought_start, a thought, thought_end, content_start, content, content_end. Any may be missing."""

    thought_start: str = "<think>"
    thought_end: str = "</think>"
    content_start: str = ""
    content_end: str = ""
    header: str = ""  # the template's text from the question up to the answer

    def without_header(self, turn: str) -> str:
        """Returns a rendered turn from where its content or calls begin, so also without an empty thought."""
        rest = turn.removeprefix(self.header)
        thought, closed, reply = rest.partition(self.thought_end)
        if closed and not thought.replace(self.thought_start, "").strip():
            return reply
        return rest.lstrip().removeprefix(self.thought_start) if rest.lstrip().startswith(self.thought_start) else rest


_layouts: weakref.WeakKeyDictionary[Tokenizer, TurnLayout] = weakref.WeakKeyDictionary()


def turn_layout(tokenizer: Tokenizer) -> TurnLayout:
    if tokenizer not in _layouts:
        _layouts[tokenizer] = _derive(TurnProbe(tokenizer))
    return _layouts[tokenizer]


def can_think(tokenizer: Tokenizer) -> bool:
    """Returns whether the template or the vocabulary knows the start of a thought, which is otherwise a guess."""
    start = turn_layout(tokenizer).thought_start
    is_guess = start == TurnLayout.thought_start and start not in tokenizer.added_tokens.values()
    return not is_guess or tokenizer.template_mentions(start)


def _derive(probe: TurnProbe) -> TurnLayout:
    plain = probe.turn(CONTENT)
    if CONTENT not in plain:
        return _from_vocabulary(probe.tokenizer)
    before_content, _, after_content = plain.partition(CONTENT)
    thinking = probe.turn(CONTENT, THOUGHT)
    thinking_call = probe.turn(thought=THOUGHT, calls=[{}])
    turns = [turn for turn in (thinking, thinking_call) if THOUGHT in turn]
    calls = [turn for turn in [probe.turn(calls=[{}])] if NAMES[0] in turn]
    header = probe.common_start(before_content, *turns, *calls)
    if header.startswith(probe.prompt):  # the model writes the rest
        header = probe.prompt

    layout = _from_vocabulary(probe.tokenizer)
    if end := _thought_end(probe, thinking, thinking_call, before_content.removeprefix(header)):
        before_thought = turns[0].partition(THOUGHT)[0]
        opened = probe.prompt.removeprefix(header).partition(end)[0] if probe.prompt.startswith(header) else ""
        if start := before_thought.removeprefix(header).strip() or opened.strip() or _mirror(probe, header, end):
            layout = TurnLayout(start, end)
    layout = replace(layout, header=header)
    ending = probe.before_stop(after_content)
    # Where no token ends the turn, words would be the next turn's.
    atoms = probe.atoms(ending.strip())
    is_marker = all(map(probe.is_tag, atoms if ending == after_content else atoms[:1]))
    return replace(
        layout,
        content_start=layout.without_header(before_content).lstrip(),
        content_end=ending.strip() if is_marker else "",
    )


def _thought_end(probe: TurnProbe, thinking: str, thinking_call: str, content_start: str) -> str:
    """Returns what follows a thought whether content or a call comes next. It is empty if no turn shows a thought."""
    to_content = thinking.partition(THOUGHT)[2].rpartition(CONTENT)[0]
    to_call = thinking_call.partition(THOUGHT)[2].partition(NAMES[0])[0] if NAMES[0] in thinking_call else ""
    if not to_content.strip():  # some templates keep only the thoughts that led to calls
        return next((atom for atom in probe.atoms(to_call.strip())[:1] if probe.is_tag(atom)), "")
    if content_start.strip() and (end := to_content.removesuffix(content_start)) != to_content and end.strip():
        return end.strip()
    return probe.common_start(to_content.strip(), to_call.strip()).strip() or to_content.strip()


def _mirror(probe: TurnProbe, header: str, end: str) -> str:
    """Returns the start of a thought that every turn opens: the header's last tags, back to the end's own word."""
    atoms = probe.atoms(header.rstrip())
    word = next((atom for atom in probe.atoms(end) if atom.isalpha()), None)
    last = max((index for index, atom in enumerate(atoms) if atom == word), default=len(atoms))
    tags = [index for index, atom in enumerate(atoms[:last]) if probe.is_tag(atom)]
    return "".join(atoms[tags[-1] :]) if tags else ""


def _from_vocabulary(tokenizer: Tokenizer) -> TurnLayout:
    """For a template that renders no thought, returns a pair of added tokens that names one, or else the usual tags."""
    tokens = set(tokenizer.added_tokens.values())
    matches = filter(None, map(_THOUGHT_TOKEN.fullmatch, sorted(tokens)))
    pairs = [TurnLayout(match[0], end) for match in matches if (end := f"{match[1]}/{match[2]}") in tokens]
    return pairs[0] if pairs and TurnLayout() not in pairs else TurnLayout()
