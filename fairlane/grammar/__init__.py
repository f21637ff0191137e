"""Constrained replies: schemas, regexes and tool calls, compiled to matchers."""
