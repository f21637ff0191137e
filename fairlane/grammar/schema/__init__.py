"""From a JSON Schema to a grammar that accepts only valid documents."""
