"""Turns chats into tokens, and tokens into text."""
