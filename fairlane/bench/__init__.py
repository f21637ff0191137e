"""A load generator for any OpenAI-compatible server, behind `fairlane bench` and `fairlane soak`."""
