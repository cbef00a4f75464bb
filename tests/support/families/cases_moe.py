from tests.support.families.case import SIZES, Case

ROUTED = {**SIZES, "num_experts_per_tok": 3, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
QWEN = {**ROUTED, "num_experts": 19, "moe_intermediate_size": 37, "use_sliding_window": True, "sliding_window": 70}


class MoeCase(Case):
    def make(self):
        model = super().make()
        model.set_experts_implementation("eager")  # torch's grouped matmul refuses odd sizes
        return model


GRANITE_MOE = MoeCase(
    "granitemoe",
    {
        **ROUTED,
        "num_local_experts": 7,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "embedding_multiplier": 12,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.4,
        "logits_scaling": 0.7,
    },
    refused={"num_experts_per_tok 8": {"num_experts_per_tok": 8}, "'relu'": {"hidden_act": "relu"}},
)
MIXTRAL = MoeCase(
    "mixtral",
    {**ROUTED, "num_local_experts": 5, "sliding_window": 50, "hidden_act": "gelu"},
    refused={"num_experts_per_tok 0": {"num_experts_per_tok": 0}},
)
QWEN2_MOE = MoeCase(
    "qwen2_moe",
    {**QWEN, "num_experts": 32, "shared_expert_intermediate_size": 45, "mlp_only_layers": [1], "max_window_layers": 2},
    refused={"decoder_sparse_step": {"decoder_sparse_step": 0}},
)
QWEN3_MOE = MoeCase(
    "qwen3_moe",
    {**QWEN, "num_hidden_layers": 4, "decoder_sparse_step": 2, "norm_topk_prob": True, "attention_bias": True},
)

CASES = [GRANITE_MOE, MIXTRAL, QWEN2_MOE, QWEN3_MOE]
