"""What the exporter reads from the Python engine's tokenizer. Its private parts are reached from here alone."""

import json
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from gorgon.runtime.text import chat_template
from gorgon.runtime.text.tokenizer import Tokenizer


class TokenizerSource:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer(folder)
        self.backend = self.tokenizer._backend
        # tokenizer.json in today's spelling, with every default filled in and the config's tokens added.
        self.description: dict[str, Any] = json.loads(self.backend.to_str())
        self.named_tokens = self.tokenizer._named_tokens
        self.has_chat = self.tokenizer._template is not None

    @property
    def ordinary_tokens(self) -> dict[str, int]:
        """The model's vocabulary without the added tokens."""
        added = self.tokenizer.added_tokens
        return {
            text: token_id for text, token_id in self.description["model"]["vocab"].items() if token_id not in added
        }

    def control_tokens(self) -> list[tuple[int, tokenizers.AddedToken]]:
        """Returns the tokens that a message cannot produce, in the order of their text."""
        return sorted(self.tokenizer._guard._tokens.items(), key=lambda item: item[1].content.encode())

    def respelling(self, token_id: int, text: str) -> list[int]:
        """Returns the ids that stand for a control token where a message's own text would have produced it."""
        if token_id == self.tokenizer._guard._unknown_id:
            return [token_id]
        return [piece.id for character in text for piece in self.backend.model.tokenize(character)]

    def parse_template(self) -> jinja2.nodes.Template | None:
        template = self.tokenizer._template
        if template is None:
            return None
        template._template(template.selected({}))  # raises if there is none by that name, or it is invalid
        return chat_template._environment().parse(template._sources["default"])

    def template_mentions(self, text: str) -> bool:
        template = self.tokenizer._template
        return text in self.named_tokens.values() or bool(template and template.mentions(text))
