"""Tiny assistants for a tiny Gemma 4, and transformers' drafts from them."""

import functools

import torch

from tests.support.families.case import Case
from tests.support.families.cases_gemma4 import FULL, SLIDING, UNIFIED, adjust

CENTROIDS = 10
TARGET = Case(
    "gemma4_text",
    {
        **UNIFIED,
        "vocab_size": 260,
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, SLIDING, FULL, FULL],
        "sliding_window": 9,
        "hidden_size_per_layer_input": 0,
        "attention_bias": False,
    },
    "assisted",
    adjust,
)
TEXT = {
    **TARGET.config,
    "hidden_size": 23,
    "num_attention_heads": 12,
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": 0,
}


def order_tokens(model):
    adjust(model)
    ordering = model.masked_embedding.token_ordering
    ordering.copy_(torch.randperm(len(ordering), generator=torch.Generator().manual_seed(0)))


PLAIN_HEAD = Case("gemma4_assistant", {"text_config": TEXT, "backbone_hidden_size": 42}, "plain", adjust)
CENTROID_HEAD = Case(
    "gemma4_assistant",
    {**PLAIN_HEAD.config, "use_ordered_embeddings": True, "num_centroids": CENTROIDS, "centroid_intermediate_top_k": 4},
    "centroids",
    order_tokens,
)


def reference(target, assistant):
    """Returns a function of a text and a path of drafts after it, which gives the assistant's next logits."""

    @functools.cache
    def target_pass(known):
        output = target.model(torch.tensor([known]), use_cache=False, return_shared_kv_states=True)
        states = dict(output.shared_kv_states.items())
        # The text's last token has no K/V yet, and is the last of its window.
        states[SLIDING] = tuple(each[:, :, 1 - target.config.sliding_window :] for each in states[SLIDING])
        return output.last_hidden_state[:, -1:], states

    @torch.no_grad()
    def logits(text, path):
        hidden, states = target_pass(text[:-1])
        for token in (text[-1], *path):
            inputs = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), hidden], dim=-1)
            position = torch.tensor([[len(text) - 1]])
            output = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=states)
            hidden = output.last_hidden_state
        return output.logits[0, 0].numpy()

    return logits
