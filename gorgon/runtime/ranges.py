"""The bounds on options that the Python engine and the C runtime share. `generate` copies them to C."""

REAL_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-3, 1e3),
    "presence_penalty": (-1e3, 1e3),
    "frequency_penalty": (-1e3, 1e3),
}
GREEDY_BELOW = 1e-6  # a lower temperature counts as 0, since logits are divided by it
LARGEST_BIAS = 1e30  # keeps a biased logit finite in float32
MAX_THREADS = 1024
MAX_DRAFT_ROWS = 64  # a draft tree fits in one K/V page
