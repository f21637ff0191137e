"""A load generator for any OpenAI-compatible server. Its public interface is `python -m loadtest`."""
