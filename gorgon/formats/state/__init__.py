"""The schema of the loop's state: the tensors through which a host and a compiled library talk.

A slot holds one sequence for its lifetime. A batch entry is one sequence's part in one step, and a row is one token of
that step. A token's position is its place in the text, and its cell is where its K/V lie in the slot's pages. The two
differ only for the nodes of a draft tree, until commit moves the accepted ones.

The host allocates every tensor, zeroed. A tensor that has been released keeps its dtype and its dimensions, and one
that is added names a capability, so that older libraries still run. After a change, run
`python -m gorgon.runtime.generate`, which writes both hosts' views of this schema.
"""

from collections.abc import Collection

from gorgon.formats.state.core import CORE
from gorgon.formats.state.optional import OPTIONAL
from gorgon.formats.state.terms import (
    CAPABILITIES,
    ENTRIES,
    IMAGE_EMBEDDINGS,
    IMAGE_ROW,
    IMAGE_ROWS,
    LEARNED_TABLES,
    LEARNED_WORDS,
    LEARNING,
    MAX_BIASES,
    MAX_CHILDREN,
    MAX_DEPTH,
    MAX_LOGPROBS,
    MAX_NODES,
    PAGE,
    PLANNER,
    PLANNER_WORDS,
    SCORING,
    SLOTS,
    Capacity,
    Dimension,
    Node,
    NodeSource,
    Offset,
    Place,
    StateTensor,
    Supplied,
    Timed,
    Writer,
)

__all__ = [
    "CAPABILITIES",
    "ENTRIES",
    "IMAGE_EMBEDDINGS",
    "IMAGE_ROW",
    "IMAGE_ROWS",
    "LEARNED_TABLES",
    "LEARNED_WORDS",
    "LEARNING",
    "MAX_BIASES",
    "MAX_CHILDREN",
    "MAX_DEPTH",
    "MAX_LOGPROBS",
    "MAX_NODES",
    "PAGE",
    "PLANNER",
    "PLANNER_WORDS",
    "SCHEMA",
    "SCORING",
    "SLOTS",
    "Capacity",
    "Dimension",
    "Node",
    "NodeSource",
    "Offset",
    "Place",
    "StateTensor",
    "Supplied",
    "Timed",
    "Writer",
    "capabilities_of",
    "tensors",
]

SCHEMA = (*CORE, *OPTIONAL)


def capabilities_of(names: Collection[str]) -> set[str]:
    """Returns the capabilities that a library needs in order to have those tensors."""
    return {tensor.capability for tensor in SCHEMA if tensor.capability and tensor.name in names}


def tensors(capacity: Capacity, capabilities: Collection[str] = ()) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Returns the dtype and the shape of each tensor of a library with those capabilities, by name."""
    present = [tensor for tensor in SCHEMA if tensor.capability is None or tensor.capability in capabilities]
    return {tensor.name: (tensor.dtype, tensor.sizes(capacity)) for tensor in present}
