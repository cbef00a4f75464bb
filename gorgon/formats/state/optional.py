"""The tensors that only a library with their capability has."""

from gorgon.formats.state.terms import (
    IMAGE_ROWS,
    LEARNED_TABLE,
    LEARNED_TABLES,
    LEARNED_WORDS,
    LEARNING,
    LOGPROBS,
    OUTPUTS,
    PLANNER,
    PLANNER_MEMORY,
    ROWS,
    SCORING,
    SLOTS,
    Offset,
    StateTensor,
    Supplied,
    Timed,
    Writer,
)

_PLANNER = (
    StateTensor(
        "tree_rows",
        "int32",
        (1,),
        Writer.HOST,
        "Fixes the rows of each tree, root included; 0 leaves them to the planner.",
        capability=PLANNER,
    ),
    StateTensor(
        "draft_forced",
        "int32",
        (1,),
        Writer.HOST,
        "Says whether each step verifies a node even at a loss.",
        capability=PLANNER,
    ),
    StateTensor(
        "step_seconds",
        "float32",
        (len(Timed),),
        Writer.HOST,
        "Holds the `Timed` parts of the last step.",
        capability=PLANNER,
    ),
    StateTensor(
        "backlog_limit",
        "int32",
        (1,),
        Writer.LIBRARY,
        "Lets the drafter run in the next step if it has at most this many tokens to read first; -1 pauses it.",
        reported=True,
        capability=PLANNER,
    ),
    StateTensor(
        "draft_deeper",
        "int32",
        (1,),
        Writer.LIBRARY,
        "Says whether the drafter's next level is worth its time.",
        reported=True,
        capability=PLANNER,
    ),
    StateTensor(
        "plain_seconds",
        "float32",
        (1,),
        Writer.LIBRARY,
        "Estimates the time of a step of one row. It is below a microsecond until a step has been timed.",
        reported=True,
        capability=PLANNER,
    ),
    StateTensor(
        "planner_memory",
        "float32",
        (PLANNER_MEMORY,),
        Writer.LIBRARY,
        "Holds what the planner has learnt, in a layout that no host knows.",
        capability=PLANNER,
    ),
)

_SCORING = (
    StateTensor(
        "prompt_logprobs",
        "float32",
        (OUTPUTS,),
        Writer.LIBRARY,
        "Holds the log-probability of the prompt's token that follows each output.",
        capability=SCORING,
    ),
    StateTensor(
        "prompt_top_tokens",
        "int32",
        (OUTPUTS, LOGPROBS),
        Writer.LIBRARY,
        "Lists the likeliest tokens in that token's place, best first.",
        capability=SCORING,
    ),
    StateTensor(
        "prompt_top_logprobs",
        "float32",
        (OUTPUTS, LOGPROBS),
        Writer.LIBRARY,
        "Holds the log-probabilities of `prompt_top_tokens`.",
        capability=SCORING,
    ),
)

_LEARNING = (
    StateTensor(
        "use_learned",
        "int32",
        (1,),
        Writer.HOST,
        "Says whether the learned drafter proposes tokens.",
        capability=LEARNING,
    ),
    StateTensor(
        "learned",
        "int32",
        (LEARNED_TABLES, LEARNED_TABLE, LEARNED_WORDS),
        Writer.BOTH,
        "Holds what it has learnt. A host only saves and restores entries, of which an unused one is all zeros.",
        capability=LEARNING,
    ),
)

_IMAGE_ROWS = (
    StateTensor(
        "supplied_span",
        "int32",
        (SLOTS, len(Supplied)),
        Writer.HOST,
        "Holds the `Supplied` fields of the sequence's part in this step. Zeros mean plain text.",
        capability=IMAGE_ROWS,
    ),
    StateTensor(
        "supplied_offsets",
        "int32",
        (ROWS, len(Offset)),
        Writer.HOST,
        "Holds the `Offset` fields of each row in those spans.",
        capability=IMAGE_ROWS,
    ),
    StateTensor(
        "rope_shift",
        "int32",
        (SLOTS,),
        Writer.HOST,
        "Is added to the M-RoPE positions of the sequence's other rows, which follow its images.",
        capability=IMAGE_ROWS,
    ),
)

OPTIONAL = (*_PLANNER, *_SCORING, *_LEARNING, *_IMAGE_ROWS)
