"""Calling models: `Chat` for OpenAI-compatible endpoints, `Batch`, prompts and prices.

Both classes make their requests as saved calls. An SDK is imported only on first use.
"""
