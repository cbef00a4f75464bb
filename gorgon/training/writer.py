"""Makes examples: the model answers prompts that it wrote itself, or the user's."""

import random
import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from gorgon.errors import GorgonError
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.training import seeds
from gorgon.training.corpus import Example
from gorgon.training.data import Messages, UserData, user
from gorgon.training.teacher import Teacher

TEMPERATURE = 0.8
GREEDY_SHARE = 0.5
PROMPT_TEMPERATURE = 0.9
ANSWER_TOKENS = 256
REQUEST_TOKENS = 80
HISTORY_SIZE = 20_000  # the documents, and the chats, that later rounds draw on
USER_PASSES = 4  # the most answers to one of the user's prompts
LOOP_LENGTH = 12  # the tokens of a passage whose repetition counts as a loop
LOOP_REPEATS = 3

# How often each choice is made, for variety in the prompts.
_CONTINUE_DOCUMENT_SHARE = 0.6
_DOCUMENT_OPENING_SHARE = 0.5  # for a model without a chat template; the other openings are requests
_ONE_LINE_PASSAGE_SHARE = 0.4
_SYSTEM_PROMPT_SHARE = 0.1
_END_AT_QUESTION_SHARE = 0.7

# As shares of the room for a prompt.
_LONGEST_CONTINUED_DOCUMENT = 0.7
_LONGEST_PASSAGE = 0.9
_SHORTEST_EXCERPT = 16  # tokens


@dataclass
class PendingChat:
    chat: Messages
    # How the model finishes the last message before it answers: not at all, to its end, or to a question mark.
    finish: str = ""


class ExampleWriter:
    """The base of both sources of prompts. It encodes them, and has the teacher answer."""

    def __init__(self, teacher: Teacher, tokenizer: Tokenizer, context: int) -> None:
        self.teacher = teacher
        self.tokenizer = tokenizer
        self.context = context
        self.answer_tokens = min(ANSWER_TOKENS, context // 4)
        self.prompt_tokens = context - self.answer_tokens
        try:
            first, second = (tokenizer.encode_chat([user(text)]) for text in ("a", "7"))
        except GorgonError:
            self.closing = None  # No chat template: prompts are plain text.
        else:
            # How many tokens follow the text of the last message.
            pairs = zip(reversed(first), reversed(second), strict=False)
            self.closing = next((n for n, (a, b) in enumerate(pairs) if a != b), 0)

    def write(self, done: int, count: int, rng: random.Random) -> list[Example] | None:
        """Returns examples from `count` more prompts after the first `done`, or None when there are no more."""
        raise NotImplementedError

    def encode(self, chat: Messages) -> list[int]:
        if self.closing is None:
            return self.tokenizer.encode("\n\n".join(message["content"] for message in chat))
        return self.tokenizer.encode_chat(chat)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.tokenizer.stop_ids])

    def answer(self, prompts: list[list[int]], temperatures: list[float], rng: random.Random) -> list[Example]:
        answers = self.teacher.generate(prompts, temperatures, self.answer_tokens, rng.getrandbits(30))
        return [Example.of(prompt, cut_loop(answer)) for prompt, answer in zip(prompts, answers, strict=True)]


class SelfWriter(ExampleWriter):
    """Has the model write its own prompts.

    Each round draws on the documents and chats of the rounds before, so prompts grow longer as it goes.
    """

    def __init__(self, teacher: Teacher, tokenizer: Tokenizer, context: int, long_share: float) -> None:
        super().__init__(teacher, tokenizer, context)
        self.long_share = long_share
        self.documents: deque[list[int]] = deque(maxlen=HISTORY_SIZE)
        self.chats: deque[Messages] = deque(maxlen=HISTORY_SIZE)

    def write(self, done: int, count: int, rng: random.Random) -> list[Example]:
        document_count = count if self.closing is None else round(count * self.long_share / 3)
        documents = [self._document(rng) for _ in range(document_count)]
        requests = [self._request(rng) for _ in range(count - document_count)]
        self._finish(requests, rng)
        encoded = [(request.chat, self.encode(request.chat)) for request in requests]
        fitting = [(chat, prompt) for chat, prompt in encoded if len(prompt) <= self.prompt_tokens]
        temperatures = [0.0 if rng.random() < GREEDY_SHARE else TEMPERATURE for _ in fitting]
        prompts = [prompt for _, prompt in fitting] + documents
        examples = self.answer(prompts, temperatures + [TEMPERATURE] * len(documents), rng)
        for (chat, _), example in zip(fitting, examples, strict=False):
            if example.tokens[-1] in self.tokenizer.stop_ids:
                self.chats.append([*chat, {"role": "assistant", "content": self.decode(example.answer.tolist())}])
        self.documents.extend(example.tokens.tolist() for example in examples[len(fitting) :])
        return examples

    def _document(self, rng: random.Random) -> list[int]:
        if self.documents and rng.random() < _CONTINUE_DOCUMENT_SHARE:
            earlier = rng.choice(self.documents)
            if (
                earlier[-1] not in self.tokenizer.stop_ids
                and len(earlier) <= self.prompt_tokens * _LONGEST_CONTINUED_DOCUMENT
            ):
                return earlier
        as_document = self.closing is not None or rng.random() < _DOCUMENT_OPENING_SHARE
        openings = seeds.DOCUMENTS if as_document else rng.choice(seeds.REQUESTS)
        return self.tokenizer.encode(seeds.fill(rng.choice(openings), rng))[: self.prompt_tokens]

    def _passage(self, rng: random.Random) -> str:
        wanted = int(self.prompt_tokens * _LONGEST_PASSAGE * rng.uniform(0.15, 1) ** 2)
        parts = []
        while wanted > _SHORTEST_EXCERPT:
            tokens = rng.choice(self.documents)[:wanted]
            wanted -= len(tokens)
            # The heading only steered the model.
            parts.append(_whole_sentences(re.sub(r"\A.{0,60}\n\n", "", self.decode(tokens))))
        passage = "\n".join(parts)
        return " ".join(passage.split()) if rng.random() < _ONE_LINE_PASSAGE_SHARE else passage

    def _request(self, rng: random.Random) -> PendingChat:
        draw = rng.random()
        if draw < self.long_share / 3 and self.chats:
            return PendingChat([*rng.choice(self.chats), user(rng.choice(seeds.FOLLOW_UPS))], "message")
        system = {"role": "system", "content": seeds.fill(rng.choice(seeds.SYSTEM_PROMPTS), rng)}
        chat = [system] if rng.random() < _SYSTEM_PROMPT_SHARE else []
        if draw < self.long_share and self.documents:
            task = rng.choice(rng.choice(seeds.TASKS))
            text = seeds.fill(task.removesuffix("..."), rng).replace("{passage}", self._passage(rng))
            request = PendingChat([*chat, user(text)], "question" if task.endswith("...") else "")
        else:
            request = PendingChat([*chat, user(seeds.fill(rng.choice(rng.choice(seeds.REQUESTS)), rng))], "message")
        if chat:
            try:
                self.encode(request.chat)
            except GorgonError:  # Some templates refuse a system message.
                del request.chat[0]
        return request

    def _finish(self, requests: list[PendingChat], rng: random.Random) -> None:
        """Lets the model go on with each unfinished user message, by leaving out the tokens that would close it."""
        encoded = [(request, self.encode(request.chat)) for request in requests if request.finish]
        fitting = [(request, prompt) for request, prompt in encoded if len(prompt) <= self.prompt_tokens]
        endings = self.teacher.generate(
            [prompt[: len(prompt) - (self.closing or 0)] for _, prompt in fitting],
            [PROMPT_TEMPERATURE] * len(fitting),
            min(REQUEST_TOKENS, self.answer_tokens),
            rng.getrandbits(30),
        )
        for (request, _), ending in zip(fitting, endings, strict=True):
            text = self.decode(ending)
            # Left alone, the model often goes on to answer its own question.
            if request.finish == "question":
                text = re.split(r"(?<=[?.])|\n", text.lstrip("\n"))[0]
            elif "?" in text and rng.random() < _END_AT_QUESTION_SHARE:
                text = text[: text.index("?") + 1]
            elif ending[-1] not in self.tokenizer.stop_ids:
                text = _whole_sentences(text)
            request.chat[-1] = user(request.chat[-1]["content"] + text.rstrip())


class UserWriter(ExampleWriter):
    """Answers the user's prompts, greedily at first and then sampled.

    Text that is already there is taken as it is, since the labels are the model's own distribution either way.
    """

    def __init__(self, teacher: Teacher, tokenizer: Tokenizer, context: int, data: UserData) -> None:
        super().__init__(teacher, tokenizer, context)
        self.given: list[Example] = []
        prompts = [self.encode(chat) for chat in data.chats if chat[-1]["role"] != "assistant"]
        self.prompts = [prompt for prompt in prompts if len(prompt) <= self.prompt_tokens]
        self.skipped = len(prompts) - len(self.prompts)
        random.Random(0).shuffle(self.prompts)
        # Many tokenizers open every text with BOS. An answer has none, and each piece of a document needs one.
        opening = [a for a, b in zip(tokenizer.encode(""), tokenizer.encode("a"), strict=False) if a == b]
        for chat in data.chats:
            for turn, message in enumerate(chat):
                if turn and message["role"] == "assistant":
                    self._give(self.encode(chat[:turn]), tokenizer.encode(message["content"])[len(opening) :])
        for document in data.documents:
            tokens = tokenizer.encode(document)[len(opening) :]
            for start in range(0, len(tokens), 2 * self.answer_tokens):
                self._give([*opening, tokens[start]], tokens[start + 1 : start + 2 * self.answer_tokens])

    def _give(self, prompt: list[int], answer: list[int]) -> None:
        if len(prompt) > self.prompt_tokens:
            self.skipped += 1
        else:
            self.given.append(Example.of(prompt, answer[: min(self.context - len(prompt), 2 * self.answer_tokens)]))

    def write(self, done: int, count: int, rng: random.Random) -> list[Example] | None:
        total = len(self.prompts)
        chosen = range(done, min(done + count, USER_PASSES * total))
        if not chosen:
            return None
        temperatures = [0.0 if i < total else TEMPERATURE for i in chosen]
        return self.answer([self.prompts[i % total] for i in chosen], temperatures, rng)


def cut_loop(tokens: list[int]) -> list[int]:
    """Ends an answer where it says the same thing a third time. Small models loop, and loops teach nothing."""
    seen: Counter[tuple[int, ...]] = Counter()
    for end in range(LOOP_LENGTH, len(tokens) + 1):
        run = tuple(tokens[end - LOOP_LENGTH : end])
        seen[run] += 1
        if seen[run] == LOOP_REPEATS:
            return tokens[:end]
    return tokens


def _whole_sentences(text: str) -> str:
    match = re.match(r".*[.!?](?=\s|$)", text, re.DOTALL)
    return match[0] if match else text
