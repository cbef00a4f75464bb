"""llama-server's own routes: fill-in-the-middle, and the tokenizer and chat template by themselves."""
