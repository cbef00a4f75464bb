"""The entry points, which are the same for every model. A step calls them in this order:

plant, expand_*  Start each sequence's candidates, and let the drafter add a level per call.
choose           Pick the trees and lay out their rows. A host may then compute token masks.
verify           Run the target's forward pass.
accept           Sample down the trees.
score            Give the log-probabilities of the prompts' own tokens. Only a step that scores a prompt calls it.
commit           Keep the accepted rows.
observe          Show them to a drafter that reads hidden states. `catch_up` feeds one that reads text.
learn            Teach the learned drafter the step's logits, unless the user has turned that off.

A host that speculates calls `reset_planner` once. It then starts each step with `price_and_plant` in place of `plant`,
and ends it with `review`. Plain decoding thus runs none of the planner, and a host that does not know the planner
sets the prices itself.
"""

from gorgon.compiler.drafters.base import Drafter
from gorgon.compiler.graph import Graph, Program, dimensions
from gorgon.compiler.layers.basic import concat, output_rows
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.workload import as_one_row, count_workload
from gorgon.formats.manifest import DrafterInfo
from gorgon.tir_kernels.ops.cost_prior import Workload
from gorgon.tir_kernels.ops.learned import LearnSuccessors, RankSuccessors
from gorgon.tir_kernels.ops.planning import PriceStep, ResetPlanner, ReviewLevel, ReviewStep
from gorgon.tir_kernels.ops.sampling import Accept
from gorgon.tir_kernels.ops.scoring import ScorePrompt
from gorgon.tir_kernels.ops.trees import Choose, Plant, RecordAccepted


def _plant(g: Graph, drafter: Drafter | None, priced: bool) -> None:
    g.call(Plant(drafter.shift if drafter else 0))
    if priced:
        g.call(PriceStep())
    # The planner has seen only the roots, so it prices a block's pass by the sequence, as it does any first level.
    if drafter and drafter.block_layout:
        g.call(drafter.block_layout)


def add_loop(program: Program, model: Decoder, tap_layers: tuple[int, ...], drafter: Drafter | None = None) -> None:
    """Adds the entry points that every library has. `verify` publishes the residual stream entering `tap_layers`."""
    if model.vision:
        assert not (model.vision.whole_rows and model.recurrent), "a whole image may run twice, and has no snapshots"
        program.rope_sections = model.vision.rope_sections
    with program.entry_point("plant") as g:
        _plant(g, drafter, priced=False)
    with program.entry_point("choose") as g:
        g.call(Choose())
    with program.entry_point("verify") as g:
        hidden, streams = model(g)
        g.publish("hidden", hidden)
        g.publish("taps", concat(g, *(streams[layer] for layer in tap_layers)))
        g.publish("logits", model.logits(g, output_rows(g, hidden)))
    with program.entry_point("accept") as g:
        g.call(Accept(model.vocabulary), logits=g.published("logits"))
    with program.entry_point("score") as g:
        g.call(ScorePrompt(model.vocabulary), logits=g.published("logits"))
    with program.entry_point("commit") as g:
        for cache in model.caches:
            cache.commit(g)
        g.call(RecordAccepted())
    _add_learning(program)


def add_drafter(program: Program, drafter: Drafter, kind: str) -> DrafterInfo:
    for level in range(drafter.distinct_levels):
        with program.entry_point(f"expand_{level}", all_outputs=not drafter.reads_text) as g:
            logits = drafter.logits(g, level)
            g.publish("draft_logits", logits)
            drafter.grow(g, logits)
            g.call(ReviewLevel())
    with program.entry_point("catch_up" if drafter.reads_text else "observe") as g:
        drafter.read(g)
    if drafter.block_layout:
        return DrafterInfo(kind, ("expand_0",), drafter.reads_text, drafter.block_layout.block.size, drafter.depth)
    levels = tuple(f"expand_{min(level, drafter.distinct_levels - 1)}" for level in range(drafter.depth))
    return DrafterInfo(kind, levels, drafter.reads_text)


def add_planner(program: Program, drafter: Drafter | None = None) -> None:
    """Adds the planner's entry points, once those of the passes whose costs it has to guess are there."""
    target_work = count_workload(program.entry_points["verify"])
    drafter_work = count_workload(program.entry_points["expand_0"]) if drafter else Workload()
    if drafter and drafter.block_layout:
        drafter_work = as_one_row(drafter_work, drafter.block_layout.block.size)
    with program.entry_point("reset_planner") as g:
        g.call(ResetPlanner(target_work, drafter_work, reads_text=bool(drafter and drafter.reads_text)))
    with program.entry_point("price_and_plant") as g:
        _plant(g, drafter, priced=True)
    with program.entry_point("review") as g:
        g.call(ReviewStep())


def _add_learning(program: Program) -> None:
    with program.entry_point("learn") as g:
        logits = g.published("logits")
        keys, ranked, probabilities, written = g.call(RankSuccessors(dimensions(logits)[1]), logits=logits)
        g.call(LearnSuccessors(), keys=keys, ranked=ranked, probabilities=probabilities, written=written)
