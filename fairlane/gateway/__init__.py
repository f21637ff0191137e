"""HTTP: routes, wire types, streaming and errors."""
