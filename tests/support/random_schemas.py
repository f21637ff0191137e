"""Random schemas and values, drawn from small pools so that keywords often bear on each other."""

NAMES = ["a", "b", "ab", 'q"', "é"]
TEXTS = ["", "a", "ab", "ba", "abc", "1", 'a"\n', "é🌊", "2024-02-29"]
NUMBERS = [-100, -7, -1.5, -1, 0, 0.25, 1, 2, 2.5, 3, 6, 10, 99, 1000]
PATTERNS = ["^a", "b$", "^[a-c]{1,2}$", "^[^a]*$", "[0-9]", "^(a|ab)*$", '"', "^(?!ab).+"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(rng, depth=2):
    kind = rng.randrange(5 if depth else 3)
    if kind == 3:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 4:
        return {name: random_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(4))}
    return rng.choice([[None, True, False], NUMBERS, TEXTS][kind])


def random_schema(rng, depth=3, *, nested=False):
    if rng.random() < 0.05:
        return rng.random() < 0.7
    if nested and rng.random() < 0.05:
        return {"$ref": "#"}

    def child():
        return random_schema(rng, depth - 1, nested=True)

    def branch():
        return random_schema(rng, depth - 1, nested=nested)

    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    def count():
        return rng.randrange(4)

    kind = rng.choice(TYPES)
    numeric = {
        **{
            name: lambda: rng.choice(NUMBERS) for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        },
        "multipleOf": lambda: rng.choice([1, 2, 3, 7, 10, 0.5, 0.25]),
    }
    own = {
        "integer": numeric,
        "number": numeric,
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: rng.choice(PATTERNS)},
        "array": {"minItems": count, "maxItems": count}
        | ({"items": child, "prefixItems": lambda: some(child), "contains": child} if depth else {}),
        "object": {"required": lambda: rng.sample(NAMES, count()), "minProperties": count, "maxProperties": count},
    }.get(kind, {})
    if kind == "object" and depth:
        own |= {
            "properties": lambda: {name: child() for name in rng.sample(NAMES, count())},
            "additionalProperties": lambda: rng.choice([False, child()]),
            "patternProperties": lambda: {rng.choice(PATTERNS): child()},
            "propertyNames": lambda: {"maxLength": count()},
            "dependentRequired": lambda: {rng.choice(NAMES): [rng.choice(NAMES)]},
        }
    schema = {"type": rng.choice([kind, kind, list({kind: 0, "null": 0})])} if rng.random() < 0.8 else {}
    schema |= {name: make() for name, make in own.items() if rng.random() < (0.8 if name == "properties" else 0.3)}
    if rng.random() < 0.1:
        schema["enum"] = [random_value(rng, 1) for _ in range(8)]
    if depth and rng.random() < 0.4:
        name = rng.choice(["anyOf", "oneOf", "allOf", "not", "if"])
        schema[name] = branch() if name in ("not", "if") else some(branch)
        schema |= {"then": branch(), "else": branch()} if name == "if" else {}
    return schema
