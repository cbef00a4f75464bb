"""Reads checkpoints that MLC LLM has converted, and presents them as the Hugging Face checkpoints they came from."""

CONFIG_FILE = "mlc-chat-config.json"
INDEX_FILES = ("tensor-cache.json", "ndarray-cache.json")  # the second is the older name
