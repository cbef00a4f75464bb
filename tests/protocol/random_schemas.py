"""Random JSON schemas, values that mostly fit them, and small changes to those values."""

import copy

NAMES = ["a", "ab", "b", "count", "path", "start", "é", "x_1", "required", "properties"]
OTHER_NAMES = ["abc", "x_2", "z", 'q"\\', "🐍"]
NULL = {"type": "null"}
SCALARS = [
    (NULL, [None]),
    ({"type": "integer", "minimum": 0, "maximum": 9}, [0, 7]),
    ({"type": "number"}, [1.5, -20]),
    ({"type": "boolean"}, [True, False]),
    ({"type": "string"}, ["", 'a", "b": {[', "é\n"]),
    ({"type": "string", "pattern": "^[a-c]+$"}, ["abc"]),
    ({"type": ["integer", "null"]}, [3, None]),
    ({"enum": ["on", 2, None]}, ["on", 2, None]),
    ({"const": "fixed"}, ["fixed"]),
    ({"enum": [{"a": 1}, {"b": [2, {"a": 1, "b": 2}], "a": 1}]}, [{"a": 1}, {"b": [2, {"a": 1, "b": 2}], "a": 1}]),
    ({"type": "integer", "minimum": 3, "maximum": 2}, [3]),
    ({}, [1, {"z": [1], "a": {}}]),
]
STRAYS = [None, 11, "stray", [], {}, [1], {"a": 1}]


class RandomSchemas:
    def __init__(self, generator):
        self.random = generator

    def parameters(self, plain):
        """A `plain` schema is only a list of properties, which tags can hold."""
        self.definitions = {"node": self._object(1)}
        self.definitions["node"]["properties"]["next"] = {"anyOf": [{"$ref": "#/$defs/node"}, NULL]}
        root = self._object(0)
        if plain:
            root = {"properties": root["properties"], "required": root["required"]}
        return {"additionalProperties": False, **root, "type": "object", "$defs": self.definitions}

    def _schema(self, depth):
        kind = self.random.choice(["scalar"] * 4 + ["object"] * 2 + ["array", "tuple", "union", "both", "reference"])
        if kind == "scalar" or depth > 2:
            return self.random.choice(SCALARS)[0]
        if kind == "object":
            return self._object(depth)
        if kind == "union":
            return {"anyOf": [self._object(depth), self._schema(depth + 1), self._object(depth)]}
        if kind == "both":
            return {"allOf": [self._object(depth), self._object(depth)]}
        if kind == "reference":
            return {"$ref": "#/$defs/node"} if depth == 1 else {"type": "array", "items": {"$ref": "#/$defs/node"}}
        array = {"type": "array", "items": self._schema(depth + 1)}
        if kind == "tuple":
            array["prefixItems"] = [self._schema(depth + 1) for _ in range(self.random.randint(1, 2))]
            array["items"] = self.random.choice([array["items"], False])
        return array | self._sometimes(minItems=self.random.randint(0, 2), maxItems=self.random.randint(0, 3))

    def _object(self, depth):
        names = self.random.sample(NAMES, self.random.randint(0 if depth else 2, 4))
        return {
            "type": "object",
            "properties": {name: self._schema(depth + 1) for name in names},
            "required": [name for name in names if self.random.random() < 0.4],
            "additionalProperties": self.random.choice([False, False, True, self._schema(depth + 2)]),
        } | self._sometimes(
            minProperties=self.random.randint(0, 2),
            maxProperties=self.random.randint(1, 4),
            patternProperties={self.random.choice([r"^x_\d$", "b", "^z|c$"]): self._schema(depth + 2)},
        )

    def _sometimes(self, **keywords):
        return {keyword: value for keyword, value in keywords.items() if self.random.random() < 0.15}

    def value(self, schema, depth=0):
        """Its keys are in random order."""
        if isinstance(schema, bool) or depth > 6:
            return self.random.choice(STRAYS)
        if "$ref" in schema:
            return self.value(self.definitions["node"], depth)
        if "anyOf" in schema:
            return self.value(self.random.choice(schema["anyOf"]), depth)
        if "allOf" in schema:
            return self._shuffled(self.value(schema["allOf"][0], depth) | self.value(schema["allOf"][1], depth))
        if schema.get("type") == "array":
            items = [*schema.get("prefixItems", ()), *[schema["items"]] * 3]
            return [self.value(item, depth + 1) for item in items[: self.random.randint(0, 3)]]
        if schema.get("type") != "object":
            return self._shuffled(self.random.choice(next(values for known, values in SCALARS if known == schema)))
        chosen = {
            name: own
            for name, own in schema["properties"].items()
            if name in schema["required"] or self.random.random() < 0.6
        }
        for other in (schema["additionalProperties"], *schema.get("patternProperties", {}).values()):
            if other is not False and self.random.random() < 0.6:
                chosen[self.random.choice(OTHER_NAMES[:3] if "patternProperties" in schema else OTHER_NAMES)] = other
        return self._shuffled({name: self.value(own, depth + 1) for name, own in chosen.items()})

    def _shuffled(self, value):
        if not isinstance(value, dict):
            return value
        return dict(self.random.sample(list(value.items()), len(value)))

    def changed(self, value):
        """A copy with one key or item added, removed or replaced, at any depth."""
        value = copy.deepcopy(value)
        containers = [value]
        for container in containers:
            children = container.values() if isinstance(container, dict) else container
            containers += [child for child in children if isinstance(child, dict | list)]
        container = self.random.choice(containers)
        places = list(container) if isinstance(container, dict) else list(range(len(container)))
        stray = self.random.choice(STRAYS)
        if places and self.random.random() < 0.4:
            del container[self.random.choice(places)]
        elif places and self.random.random() < 0.5:
            container[self.random.choice(places)] = stray
        elif isinstance(container, dict):
            container[self.random.choice(NAMES)] = stray
        else:
            container.append(stray)
        return value
