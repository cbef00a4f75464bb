"""Fields that clients send for other servers, as far as they change nothing here."""

# These steer billing, scheduling or caching, or only the look of a response.
_COSMETIC = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("cache_prompt", "id_slot", "n_cache_reuse", "n_keep", "timings_per_token", "return_progress"),  # llama.cpp's
    *("sse_ping_interval", "keep_alive", "request_id", "priority"),
)
# These tune a sampler that `NEUTRAL` keeps switched off.
_IDLE = (
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
)
IGNORED = frozenset({*_COSMETIC, *_IDLE})

# Features that Gorgon lacks, each with the values that turn it off.
NEUTRAL = {
    **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("top_a", "min_tokens", "n_indent", "t_max_predict_ms"), (0,)),
    **dict.fromkeys(("best_of", "typical_p", "typ_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("lora", "stop_token_ids"), ([],)),
    "top_n_sigma": (-1, 0),
    "min_keep": (0, 1),
    "skip_special_tokens": (True,),
    "modalities": (["text"],),
}
