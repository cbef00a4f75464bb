"""Tiny random checkpoints, saved by transformers."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TOKENS = 258  # two special tokens, then the 256 bytes
EOS = 1
LONG_CONTEXT = 32768  # of the `roomy_folder` fixture
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: "

# No size is a multiple of a vector, a panel or a quantisation group, and there are spare output rows.
CONFIG = {
    "vocab_size": 267,
    "hidden_size": 70,
    "intermediate_size": 105,
    "num_hidden_layers": 7,
    "num_attention_heads": 10,
    "num_key_value_heads": 5,
    "head_dim": 20,
    "max_position_embeddings": 512,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": EOS,
}


def randomise(module, seed):
    """Weights large enough that every term moves the output."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 2:
                parameter.copy_(noise if "embed" in name else noise * 1.5 / parameter.shape[1] ** 0.5)
            else:
                parameter.copy_(noise * 0.2 + ("bias" not in name))
    return module.eval()


def make_model(seed=0, **config):
    return randomise(LlamaForCausalLM(LlamaConfig(**{**CONFIG, **config})), seed)


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    return save_tokenizer(folder)


def save_tokenizer(folder):
    vocabulary = {
        token: index for index, token in enumerate(["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    names |= {"unk_token": None, "pad_token": None}  # or Qwen's tokenizer class adds a token for them
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(folder)
    return folder


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().numpy()


def prompt(length, seed=0):
    return torch.randint(2, TOKENS, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
