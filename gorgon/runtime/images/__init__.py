"""Images in a prompt: decoding them, preparing them for the encoder, and their place among the tokens."""
