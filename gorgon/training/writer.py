"""Making examples: the model answers prompts that it wrote itself, or the user's."""

import random
import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from gorgon.errors import GorgonError
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.training import seeds
from gorgon.training.corpus import Example
from gorgon.training.data import Chat, UserData, user
from gorgon.training.teacher import Teacher

TEMPERATURE = 0.8
GREEDY_SHARE = 0.5
PROMPT_TEMPERATURE = 0.9
ANSWER_TOKENS = 256
REQUEST_TOKENS = 80
POOL_SIZE = 20_000
USER_PASSES = 4
LOOP_LENGTH = 12


@dataclass
class Request:
    chat: Chat
    # How the model finishes the last message before it answers: not at all, to its end, or to a question mark.
    finish: str = ""


class Writer:
    """What both sources of prompts share."""

    def __init__(self, teacher: Teacher, tokenizer: Tokenizer, context: int) -> None:
        self.teacher, self.tokenizer, self.context = teacher, tokenizer, context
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
        """Examples from `count` more prompts after the first `done`, or None when there are no more."""
        raise NotImplementedError

    def encode(self, chat: Chat) -> list[int]:
        if self.closing is None:
            return self.tokenizer.encode("\n\n".join(message["content"] for message in chat))
        return self.tokenizer.encode_chat(chat)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.tokenizer.stop_ids])

    def answer(self, prompts: list[list[int]], temperatures: list[float], rng: random.Random) -> list[Example]:
        answers = self.teacher.generate(prompts, temperatures, self.answer_tokens, rng.getrandbits(30))
        return [Example.of(prompt, cut_loop(answer)) for prompt, answer in zip(prompts, answers, strict=True)]


class SelfWriter(Writer):
    """Each round draws on the documents and chats of the rounds before, so prompts grow longer as it goes."""

    def __init__(self, teacher: Teacher, tokenizer: Tokenizer, context: int, long_share: float) -> None:
        super().__init__(teacher, tokenizer, context)
        self.long_share = long_share
        self.documents: deque[list[int]] = deque(maxlen=POOL_SIZE)
        self.chats: deque[Chat] = deque(maxlen=POOL_SIZE)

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
        if self.documents and rng.random() < 0.6:
            earlier = rng.choice(self.documents)
            if earlier[-1] not in self.tokenizer.stop_ids and len(earlier) <= self.prompt_tokens * 0.7:
                return earlier
        openings = seeds.DOCUMENTS if self.closing is not None or rng.random() < 0.5 else rng.choice(seeds.REQUESTS)
        return self.tokenizer.encode(seeds.fill(rng.choice(openings), rng))[: self.prompt_tokens]

    def _passage(self, rng: random.Random) -> str:
        wanted = int(self.prompt_tokens * 0.9 * rng.uniform(0.15, 1) ** 2)
        parts = []
        while wanted > 16:
            tokens = rng.choice(self.documents)[:wanted]
            wanted -= len(tokens)
            # The heading only steered the model.
            parts.append(_whole_sentences(re.sub(r"\A.{0,60}\n\n", "", self.decode(tokens))))
        passage = "\n".join(parts)
        return " ".join(passage.split()) if rng.random() < 0.4 else passage

    def _request(self, rng: random.Random) -> Request:
        draw = rng.random()
        if draw < self.long_share / 3 and self.chats:
            return Request([*rng.choice(self.chats), user(rng.choice(seeds.FOLLOW_UPS))], "message")
        chat = [{"role": "system", "content": seeds.fill(rng.choice(seeds.SYSTEM_PROMPTS), rng)}] * (rng.random() < 0.1)
        if draw < self.long_share and self.documents:
            task = rng.choice(rng.choice(seeds.TASKS))
            text = seeds.fill(task.removesuffix("..."), rng).replace("{passage}", self._passage(rng))
            request = Request([*chat, user(text)], "question" if task.endswith("...") else "")
        else:
            request = Request([*chat, user(seeds.fill(rng.choice(rng.choice(seeds.REQUESTS)), rng))], "message")
        if chat:
            try:
                self.encode(request.chat)
            except GorgonError:  # Some templates refuse a system message.
                del request.chat[0]
        return request

    def _finish(self, requests: list[Request], rng: random.Random) -> None:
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
            elif "?" in text and rng.random() < 0.7:
                text = text[: text.index("?") + 1]
            elif ending[-1] not in self.tokenizer.stop_ids:
                text = _whole_sentences(text)
            request.chat[-1] = user(request.chat[-1]["content"] + text.rstrip())


class UserWriter(Writer):
    """Answers the user's prompts, greedily at first and then sampled. Text that is already there is taken as it is:
    the labels are the model's own distribution either way."""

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
        if seen[run] == 3:
            return tokens[:end]
    return tokens


def _whole_sentences(text: str) -> str:
    match = re.match(r".*[.!?](?=\s|$)", text, re.DOTALL)
    return match[0] if match else text
