"""The names of the keys that say what a Redis holds. Each Lua file lists the other keys that it uses."""

PREFIX = "{fairlane}:"  # one hash tag, so that a script may use any key
FORMAT_KEY = PREFIX + "format"
MOVES_KEY = PREFIX + "moves"  # how far the records have moved to PostgreSQL
MOVING_KEY = PREFIX + "moving"  # exists while `fairlane move-to-redis` has not finished
