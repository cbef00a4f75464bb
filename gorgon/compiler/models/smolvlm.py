"""SmolVLM 2, which is Idefics 3 under another name."""

from gorgon.compiler.models import idefics3

build = idefics3.build
