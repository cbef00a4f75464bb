"""What an engine offers, with a GPU under it."""

import asyncio
import json
import os
import re
import subprocess
import sys

import httpx
import pytest
import torch

from gorgon import AsyncEngine, Engine, GorgonError
from gorgon.evaluation.kernels import profile_kernels
from gorgon.runtime.backends.cuda import driver
from gorgon.training.teacher import EngineTeacher
from tests.support import tiny
from tests.support.cuda import reference
from tests.support.routing import clearly_routed_prompt

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
JSON = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


def test_grammar_fixed_trees_and_typical_acceptance(gpu):
    made, prompt = gpu("dense"), tiny.prompt(9)
    with Engine(made.bundle, speculation="eagle3", draft_rows=5) as engine:
        answer = engine.generate(prompt, response_format=JSON, temperature=2.0, seed=1, max_tokens=60)
        assert set(json.loads(answer.text)) == {"ok"}
        assert set(engine.stage_seconds) == {"draft", "verify", "accept", "commit"}
        options = {"max_tokens": 10, "ignore_eos": True, "temperature": 3.0, "seed": 2, "heads_top_k": [3, 2]}
        exact, typical = (engine.generate(prompt, acceptance=rule, **options) for rule in ("exact", "typical"))
    assert reference.shortfalls(made.reference, prompt, exact.token_ids, 3.0, 2).max() < reference.NEAR_TIE
    assert typical.steps == 3  # at that heat, whatever is drafted is typical


def test_scoring_beside_generation_keeps_within_the_rows_that_get_logits(gpu):
    made, texts = gpu("window"), [tiny.prompt(70, seed) for seed in range(5)]

    async def all_at_once():
        async with AsyncEngine(made.bundle, speculation="off") as engine:
            assert engine.device == "cuda"
            return await asyncio.gather(engine.generate(texts[0], max_tokens=3), *map(engine.logits, texts))

    for text, logits in zip(texts, asyncio.run(all_at_once())[1:], strict=True):
        reference.assert_logits_close(logits, reference.logits(made.reference, text))


def test_a_prompt_is_scored_on_the_gpu(gpu):
    made, text = gpu("window"), tiny.prompt(70)
    with Engine(made.bundle, speculation="off") as engine:
        engine.internals.library.time_kernels(True)
        scores = engine.completions.create(prompt=text, echo=True, logprobs=2, max_tokens=0).choices[0].logprobs
        assert b"score_prompt" in [kernel.name for kernel in engine.internals.library.time_kernels(False)]
    rows = torch.tensor(reference.logits(made.reference, text)[:-1, : tiny.TOKENS]).log_softmax(-1)
    found = [scores.token_logprobs[1:], [max(top.values()) for top in scores.top_logprobs[1:]]]
    expected = torch.stack([rows[range(len(rows)), text[1:]], rows.max(1).values])
    assert (torch.tensor(found) - expected).abs().max() < 3 * reference.ROW_ERROR * rows.std()


def test_stages_and_kernels_are_timed(gpu, tmp_path):
    with Engine(
        gpu("window").bundle, speculation="off", context_window_size=64, trace=tmp_path / "trace.json"
    ) as engine:
        prefill, *_ = profile_kernels(engine, engine).values()
        assert set(engine.stage_seconds) == {"draft", "verify", "accept", "commit"}
    [attention] = [figures for name, figures in prefill.items() if name.startswith("attention")]
    assert attention["calls"] == 3
    assert attention["seconds"] > 0
    assert {"step", "verify"} <= {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())}


def test_the_teacher_of_heads(gpu):
    made = gpu("moe")
    text = clearly_routed_prompt(made.reference, 6, reference.ROUTING_MARGIN)
    teacher = EngineTeacher(made.bundle, 128)
    assert teacher.engine.device == "cuda"
    [answer], features = teacher.generate([text], [0.0], 4, 0), teacher.features(torch.tensor([text]), [6], ())
    teacher.close()
    assert reference.shortfalls(made.reference, text, answer).max() < reference.NEAR_TIE
    logits = features[0, :, 0] @ made.reference.lm_head.weight.detach().cpu().T
    reference.assert_logits_close(logits.numpy(), reference.logits(made.reference, text))


def test_serve(gpu, tmp_path):
    made, prompt, environment = gpu("window"), tiny.prompt(5), dict(os.environ)
    if os.path.isabs(driver.DRIVER_LIBRARY):  # noqa: PTH117 - the emulator's
        (tmp_path / "libcuda.so.1").symlink_to(driver.DRIVER_LIBRARY)
        environment["LD_LIBRARY_PATH"] = str(tmp_path)
    command = [sys.executable, "-m", "gorgon", "serve", made.bundle, "--port=0", "--device=cuda", "--draft-rows=2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stderr.readline() == f"Running on {driver.find_gpu().name}\n"
            url = re.search(r"http://\S+", server.stderr.readline())[0]
            request = {"model": "any", "prompt": prompt, "max_tokens": 5, "temperature": 0}
            served = httpx.post(f"{url}/v1/completions", json=request, timeout=120, trust_env=False).json()
        finally:
            server.terminate()
    assert server.returncode == 0
    with Engine(made.bundle, draft_rows=2) as engine:
        assert served["choices"][0]["text"] == engine.generate(prompt, max_tokens=5).text


def test_too_little_memory_is_named_with_its_terms(gpu):
    terms = (
        r"needs \d+ MB \(weights \d+ \+ workspace \d+ \+ K/V \d+\) and 1 MB of GPU memory are available; raise max_m"
    )
    with pytest.raises(GorgonError, match=terms):
        Engine(gpu("window").bundle, max_memory=10**6)
