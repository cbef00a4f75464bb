"""The entry points, which are the same for every model. A step calls them in this order:

plant, expand_*  start each sequence's candidates, and let the drafter add a level per call
choose           pick the tree and lay out the rows (a host may compute token masks now)
verify           the target's forward pass
accept           sample down the tree
commit           keep the accepted rows
observe          show them to a drafter that reads hidden states; `catch_up` feeds one that reads text
"""

from gorgon.compiler.drafters.base import Drafter
from gorgon.compiler.graph import Program, dimensions
from gorgon.compiler.layers.basic import concat, output_rows
from gorgon.compiler.layers.decoder import Decoder
from gorgon.formats.manifest import DrafterInfo
from gorgon.tir_kernels.cpu import acceptance, drafting
from gorgon.tir_kernels.portable import tree


def add_loop(program: Program, model: Decoder, tap_layers: tuple[int, ...], shift: int) -> None:
    capacity = program.capacity
    with program.entry("plant") as g:
        g.call(tree.plant, capacity, shift)
    with program.entry("choose") as g:
        g.call(tree.choose, capacity)
    with program.entry("verify") as g:
        hidden, streams = model(g)
        g.publish("hidden", hidden)
        g.publish("taps", concat(g, *(streams[layer] for layer in tap_layers)))
        g.publish("logits", model.logits(g, output_rows(g, hidden)))
    with program.entry("accept") as g:
        g.call(acceptance.accept, capacity, logits=g.published("logits"))
    with program.entry("commit") as g:
        for cache in model.caches:
            cache.commit(g)
        g.call(acceptance.record_accepted, capacity)


def add_drafter(program: Program, drafter: Drafter, kind: str) -> DrafterInfo:
    capacity = program.capacity
    for variant in range(drafter.variants):
        with program.entry(f"expand_{variant}", all_outputs=not drafter.reads_text) as g:
            logits = drafter.logits(g, variant)
            g.publish("draft_logits", logits)
            options = (capacity, dimensions(logits)[1], drafter.shift)
            tokens, chances, *_ = g.call(
                drafting.propose, *options, logits=logits, vocabulary=g.weight(drafter.vocabulary)
            )
            g.call(tree.grow, capacity, drafter.shift, proposed=tokens, probabilities=chances)
    with program.entry("catch_up" if drafter.reads_text else "observe") as g:
        drafter.read(g)
    levels = tuple(f"expand_{min(level, drafter.variants - 1)}" for level in range(drafter.depth))
    return DrafterInfo(kind, levels, drafter.reads_text)
