"""Every kind of drafter after an image."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gorgon import Engine
from gorgon.formats.state import IMAGE_ROW
from gorgon.runtime.speculation.stepper import Stepper
from tests.compiler.models.test_drafters import with_mtp  # noqa: F401 - a fixture
from tests.runtime.images.support import FIRST, OPENING, TALL, answer, chat
from tests.support import tiny, vision
from tests.support.drafters import assistant
from tests.support.drafters.watching import watch
from tests.support.families.cases_dense import GEMMA3_WITH_IMAGES, QWEN35
from tests.support.families.cases_gemma4 import GEMMA4
from tests.support.families.cases_siglip import IDEFICS3
from tests.support.families.running import load

# A drafter shares the target's sampling noise, so at this heat even a random one is often right.
HOT = {"max_tokens": 20, "temperature": 2.5, "repetition_penalty": 1.2}
CONTENT = [OPENING, FIRST, "And:", TALL]
# Its text model has the shape for which the fixture `drafters` writes.
DRAFTED = replace(IDEFICS3, config={**IDEFICS3.config, "text_config": {**tiny.CONFIG, "model_type": "llama"}})


def drafting(folder, **options):
    return Engine(folder, "f32", draft_rows=8, threads=1, context_window_size=512, **options)


def check_drafter(folder, **options):
    """The second answer starts from the prefix cache."""
    with load(folder) as plain:
        expected = answer(plain, chat(*CONTENT), **HOT)
    with drafting(folder, **options) as engine:
        seen = watch(engine)
        for _ in range(2):
            assert answer(engine, chat(*CONTENT), **HOT) == expected
    assert any(gained > 1 for gained, _ in seen.accepted)
    assert not any(IMAGE_ROW in path for _, paths in seen.trees for path in paths)
    return seen


def test_lookup_and_the_learned_drafter(saved):
    check_drafter(saved(IDEFICS3)[1], speculation="auto")


@torch.no_grad()
def test_an_mtp_layer_reads_the_image_s_rows_at_their_positions(with_mtp, monkeypatch):  # noqa: F811
    folder, mtp = with_mtp(QWEN35)
    chunk_starts = []
    start = Stepper.start

    def watched(stepper, batch):
        chunk_starts.extend(job.computed for job, _ in batch if stepper.policy.drafter and not job.reused)
        return start(stepper, batch)

    monkeypatch.setattr(Stepper, "start", watched)
    text, _, logits = check_drafter(folder, speculation="auto").drafts[0]

    given = {}
    hook = mtp.text.register_forward_hook(
        lambda module, args, kwargs, output: given.update(kwargs, hidden=output.last_hidden_state), with_kwargs=True
    )
    vision.reference_logits(mtp.target, folder, CONTENT)
    hook.remove()
    following = torch.cat([given["inputs_embeds"][:, 1:], mtp.text.embed_tokens(torch.tensor([text[-1:]]))], dim=1)
    for position in chunk_starts:  # the layer reads a row with the chunk before it, which lacks its embedding
        if position < len(text) and text[position] == IMAGE_ROW:
            following[0, position - 1] = mtp.text.embed_tokens.weight[0]
    x = mtp.parts.projection(torch.cat([mtp.parts.token_norm(following), mtp.parts.hidden_norm(given["hidden"])], -1))
    hidden = mtp.stack(inputs_embeds=x, position_ids=given["position_ids"], use_cache=False).last_hidden_state
    np.testing.assert_allclose(logits, mtp.target.lm_head(hidden[0, -1]), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["chained", "eagle3-original", "block-dflash2"])
def test_heads_and_blocks(saved, drafters, layout):
    check_drafter(saved(DRAFTED)[1], draft=drafters(layout)[0])


@pytest.mark.slow
def test_a_draft_model_that_could_see_images_reads_only_the_text(saved):
    folder = saved(GEMMA3_WITH_IMAGES)[1]
    check_drafter(folder, draft=folder)


@pytest.mark.slow
def test_gemma_4_s_assistant(saved):
    text = {**assistant.TEXT, "vocab_size": GEMMA4.config["text_config"]["vocab_size"]}
    case = replace(assistant.PLAIN_HEAD, config={**assistant.PLAIN_HEAD.config, "text_config": text})
    check_drafter(saved(GEMMA4)[1], draft=saved(case)[1])
