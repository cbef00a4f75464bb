"""The OpenAI protocol, without HTTP: requests, responses and tool calls."""
