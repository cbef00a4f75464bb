"""Embeddings and reranking: a model reads whole texts, and each text's hidden states are pooled into one result."""
