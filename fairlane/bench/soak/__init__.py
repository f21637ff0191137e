"""The soak test: a long run of misbehaving clients against one server, then checks for leaks and billing errors."""
