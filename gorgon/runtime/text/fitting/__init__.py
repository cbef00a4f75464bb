"""Fits a chat to its template, so that the template neither refuses it nor silently drops a part of it.

A chat that needs nothing is left as it is. What is done to a turn depends on the template and on the turns beside it,
so a growing chat keeps its prefix.
"""

from collections.abc import Mapping
from typing import Any

from gorgon.runtime.text.chat_template import Chat
from gorgon.runtime.text.fitting.calls import fit_calls
from gorgon.runtime.text.fitting.probe import Probe
from gorgon.runtime.text.fitting.turns import fit_turns
from gorgon.runtime.text.image_marks import has_user_images, with_image_parts


def fit_chat(probe: Probe, chat: Chat, variables: Mapping[str, Any]) -> tuple[Chat, Mapping[str, Any]]:
    """Returns the messages and the variables for the template. It may change the messages that it is given."""
    if probe.form is None:  # it fails on the simplest chat, so probes say nothing about it
        return chat, variables
    has_images = has_user_images(chat)
    fitted = probe.form.apply(fit_turns(probe, fit_calls(probe, chat)))
    if has_images and probe.shows_images:
        fitted = list(map(with_image_parts, fitted))
    return fitted, probe.completed(variables)
