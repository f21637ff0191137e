"""Fairlane: an OpenAI-compatible LLM server for many tenants.

The public interface is the `fairlane` command and the HTTP API. Every module in this package is internal.
"""

__version__ = "0.1.0"
