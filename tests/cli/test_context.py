"""A conversation that outgrows the context."""

import re

import pytest

from gorgon.cli.terminal.conversation import Chat, Conversation, Turn
from gorgon.errors import PromptTooLong
from tests.support.terminal import assistant, run, user

SYSTEM = {"role": "system", "content": "Be brief"}
TURNS = tuple(Turn(f"question {number}", f"answer {number}") for number in range(40))


def test_a_long_chat_goes_on_with_its_system_message_and_its_newest_turns(model, answer):
    questions = [f"{number} {'x' * 60}" for number in range(12)]
    result = run("chat", *model, "--system", SYSTEM["content"], stdin="\n".join(questions))
    notes = re.findall(r"note: the context of 512 tokens is full.* oldest (\d+) turns? of (\d+)", result.stderr)
    first_turns = {int(turn): int(first) for first, turn in notes}
    assert 2 <= len(notes) <= 4  # not at every turn, which would prefill everything each time
    history = []
    first = 0
    for turn, (question, given) in enumerate(zip(questions, result.stdout.splitlines(), strict=True)):
        first = first_turns.get(turn, first)
        assert len(given) == 12
        assert given == answer([SYSTEM, *history[2 * first :], user(question)])
        history += [user(question), assistant(given)]


@pytest.mark.parametrize(("max_tokens", "room"), [(None, 128), (20, 20), (200, 200), (5000, 256)])
def test_the_answer_has_room(plain, max_tokens, room):
    conversation = Conversation(plain, Chat(SYSTEM["content"], options={"max_tokens": max_tokens}), raw=False)
    lengths = []
    for turn in TURNS:
        lengths.append(len(plain.tokenizer.encode_chat(conversation.prompt(turn.question))))
        conversation.record(turn.question, turn.answer)
    assert 512 - room - 45 < max(lengths) <= 512 - room  # a turn has fewer than 45 tokens
    assert conversation.chat.turns == TURNS  # for /save


def test_a_question_that_cannot_fit_costs_no_turn(plain):
    conversation = Conversation(plain, Chat(turns=TURNS[:3]), raw=False)
    with pytest.raises(PromptTooLong):
        conversation.prompt("x" * 600)
    assert len(conversation.prompt("Hi")) == 7


def test_taking_back_a_long_question_brings_back_what_it_pushed_out(plain):
    conversation = Conversation(plain, Chat(turns=TURNS[:3]), raw=False)
    assert conversation.prompt("x" * 450) == [user("x" * 450)]
    conversation.record("x" * 450, "y")
    conversation.change(turns=conversation.chat.turns[:-1])
    assert len(conversation.prompt("Hi")) == 7
