"""A JSON schema as a graph of subschemas, whose keywords can be dropped one by one.

The graph holds only the keywords that llguidance implements, and every reference leads into one flat `$defs`. Whatever
is dropped, each value that was valid stays valid.
"""

import json
import re
from collections.abc import Mapping
from itertools import islice
from typing import Any
from urllib.parse import unquote

# llguidance's time and memory are quadratic in an object's keys. At this size they are a few seconds and under 100 MB.
MAX_SCHEMA_SIZE = 3000
_UNORDERED_OBJECT_SIZE = 6  # what the rules for a free order add to each object
_CHARACTERS_PER_UNIT = 200  # of size, for enums and patterns
_FORCED_CHARACTERS_PER_UNIT = 20  # each forced byte is a state of the lexer
MAX_REPEATS = 100_000  # that a format may demand; llguidance works out all the text that they force at once
_PATTERN_PIECE = re.compile(r"\\[xuUpP]\{\w*\}|\\.|\{(?P<count>\d{1,18})|[()]|[^\\{()]+")
_COSTLY_TEXT = re.compile(r'": |\\[pP]')  # a key or a Unicode class, each of which costs as much as a subschema

# Where two keywords cannot both be kept, the earlier one is.
KEYWORDS = (
    *("$ref", "type", "properties", "patternProperties", "additionalProperties", "required"),
    *("prefixItems", "items", "additionalItems", "const", "enum", "allOf", "anyOf", "oneOf"),
    *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_HOLD_ONE = {"additionalProperties", "items", "additionalItems"}
_HOLD_A_LIST = {"prefixItems", "items", "allOf", "anyOf", "oneOf"}
_HOLD_A_MAP = {"properties", "patternProperties"}
# These apply to what the others leave, so without those they would forbid too much.
_TAKE_THE_REST = {
    "additionalProperties": {"properties", "patternProperties"},
    "items": {"prefixItems"},
    "additionalItems": {"items"},
}


class Subschema:
    def __init__(self, number: int, source: Mapping[str, Any], scope: Mapping[str, Any]) -> None:
        self.number = number
        self.source = source
        self.scope = source if _is_resource(source) else scope  # what "#" means here
        self.keywords: dict[str, Any] = {}  # in which a `Subschema` stands for each schema that is an object
        self.dropped: set[str] = set()
        self.target: Subschema | None = None  # of its `$ref`

    def kept(self) -> dict[str, Any]:
        return {
            keyword: value
            for keyword, value in self.keywords.items()
            if keyword not in self.dropped and self.dropped.isdisjoint(_TAKE_THE_REST.get(keyword, ()))
        }


class SchemaGraph:
    """The subschemas that the root reaches, breadth first. A keyword that would pass `max_size` is left out."""

    def __init__(self, root: Mapping[str, Any], max_size: int = MAX_SCHEMA_SIZE, any_order: bool = False) -> None:
        """With `any_order`, the size is that of a grammar in which keys come in any order."""
        self.subschemas = [Subschema(0, root, root)]
        self.size = 0
        self.is_whole = True
        self._max_size = max_size
        self._object_size = _UNORDERED_OBJECT_SIZE if any_order else 0
        self._named = _named_schemas(root)
        self._definitions: dict[int, Subschema] = {}  # by the identity of their source
        for subschema in self.subschemas:  # which grows meanwhile
            self._read(subschema)
        self._cut_endless_recursion()

    def text(self) -> str:
        """Returns the JSON of the schema that is left."""
        definitions = {str(each.number): each for each in self._definitions.values()}
        root = self.subschemas[0].kept() | ({"$defs": definitions} if definitions else {})
        return json.dumps(root, default=Subschema.kept)

    def _read(self, subschema: Subschema) -> None:
        source = self._with_fewer_properties(_translated(subschema.source))
        for keyword, value in source.items():
            target = self._resolve(value, subschema.scope) if keyword == "$ref" else None
            if keyword == "$ref" and target is None:
                continue
            size = _size(keyword, value, source) + (self._object_size if keyword == "properties" else 0)
            if self.size + size > self._max_size:
                self.is_whole = False
                subschema.dropped.add(keyword)
                continue
            self.size += size
            if target is not None:
                subschema.target = self._definition(*target)
                subschema.keywords[keyword] = f"#/$defs/{subschema.target.number}"
            else:
                subschema.keywords[keyword] = self._with_subschemas(keyword, value, subschema.scope)
        # llguidance refuses a recursive reference with a sibling, and the usual one only repeats the type.
        referred = subschema.target and subschema.target.source
        if referred and "$ref" not in referred and referred.get("type") == source.get("type"):
            subschema.keywords.pop("type", None)

    def _with_fewer_properties(self, source: dict[str, Any]) -> dict[str, Any]:
        """An object that is too large keeps its first properties, in half of the room, and is open to any others."""
        properties = source.get("properties")
        room = max(self._max_size - self.size - self._object_size, 0)
        if not isinstance(properties, Mapping) or len(properties) <= room:
            return source
        self.is_whole = False
        return source | {"properties": dict(islice(properties.items(), room // 2)), "additionalProperties": True}

    def _with_subschemas(self, keyword: str, value: Any, scope: Mapping[str, Any]) -> Any:
        if keyword in _HOLD_A_MAP and isinstance(value, Mapping):
            return {name: self._add(each, scope) for name, each in value.items()}
        if keyword in _HOLD_A_LIST and isinstance(value, list):
            return [self._add(each, scope) for each in value]
        return self._add(value, scope) if keyword in _HOLD_ONE else value

    def _add(self, source: Any, scope: Mapping[str, Any]) -> Any:
        """Returns a new subschema, or the source if that is a boolean. What is no schema allows anything."""
        if isinstance(source, bool):
            return source
        self.subschemas.append(Subschema(len(self.subschemas), source if isinstance(source, Mapping) else {}, scope))
        return self.subschemas[-1]

    def _definition(self, source: Mapping[str, Any], scope: Mapping[str, Any]) -> Subschema:
        if id(source) not in self._definitions:
            self._definitions[id(source)] = self._add(source, scope)
        return self._definitions[id(source)]

    def _resolve(self, reference: Any, scope: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]] | None:
        """Returns the schema that a reference leads to and its scope, or None if the document has no such schema."""
        if not isinstance(reference, str):
            return None
        address, _, fragment = reference.partition("#")
        scope = self._named.get(address, {}) if address else scope
        anchor, *steps = unquote(fragment).split("/")
        target: Any = self._named.get(f"#{anchor}") if anchor else scope
        try:
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            return None
        return (target, scope) if isinstance(target, Mapping) else None

    def _cut_endless_recursion(self) -> None:
        """Drops the references by which a value must hold itself, since no answer to such a schema ever ends."""
        finite: set[Subschema] = set()
        count = -1
        while count < len(finite):
            count = len(finite)
            finite.update(each for each in reversed(self.subschemas) if each in finite or _can_end(each, finite))
        for each in self.subschemas:
            if each.target and each.target not in finite and each.target.number <= each.number:
                del each.keywords["$ref"]


def _translated(source: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the implemented keywords, with the nearest of them in place of some that are not."""
    # Typed languages write an absent keyword as null.
    keywords = {
        key: value for key, value in source.items() if key in KEYWORDS and (value is not None or key == "const")
    }
    if "anyOf" not in keywords:
        keywords = {"anyOf" if key == "oneOf" else key: value for key, value in keywords.items()}
    if source.get("not") == {}:  # zod's "never", which is a branch of each optional value
        keywords["enum"] = []
    if re.fullmatch(r"uuid\d", str(keywords.get("format"))):  # pydantic's
        keywords["format"] = "uuid"
    if isinstance(keywords.get("required"), list):
        keywords["required"] = [name for name in keywords["required"] if _may_come(name, keywords)]
    return keywords


def _may_come(name: Any, keywords: Mapping[str, Any]) -> bool:
    """Returns whether an object may have the key. One that it requires and forbids is left from an older version."""
    declared = keywords.get("properties")
    is_closed = keywords.get("additionalProperties") is False and "patternProperties" not in keywords
    return isinstance(name, str) and not (is_closed and isinstance(declared, Mapping) and name not in declared)


def _size(keyword: str, value: Any, siblings: Mapping[str, Any]) -> int:
    """Returns about what a keyword costs llguidance, in subschemas, without what those hold themselves."""
    properties = siblings.get("properties")
    declared = len(properties) if isinstance(properties, Mapping) else 0
    if keyword in _HOLD_A_MAP and isinstance(value, Mapping):
        return len(value) + _text_size(" ".join(map(str, value)))
    if keyword in _HOLD_A_LIST and isinstance(value, list):
        return len(value)
    if keyword == "$ref" or keyword in _HOLD_ONE:
        return int(not isinstance(value, bool))
    if keyword == "required" and isinstance(value, list):
        return max(len(value) - declared, 0) + _text_size(" ".join(value))
    if keyword in ("minProperties", "maxProperties") and siblings.get("additionalProperties") is False:
        return declared**2 // 4  # it writes the object out once for each key
    if keyword == "const" and isinstance(value, str):
        return len(value) // _FORCED_CHARACTERS_PER_UNIT
    if keyword in ("minItems", "minLength") and isinstance(value, int):
        return max(value, 0) * MAX_SCHEMA_SIZE // MAX_REPEATS
    repeats = least_repeats(value) if keyword == "pattern" and isinstance(value, str) else 0
    return _text_size(json.dumps(value)) + repeats * MAX_SCHEMA_SIZE // MAX_REPEATS


def least_repeats(pattern: str) -> int:
    """Returns how often a regular expression demands its most repeated part. Counts around groups multiply."""
    groups = [1]  # the largest count in each open group
    last = 1  # the count in what a quantifier would apply to
    for piece in _PATTERN_PIECE.finditer(pattern):
        if piece[0] == "(":
            groups.append(1)
        if piece["count"]:
            last = min(last * int(piece["count"]), 2 * MAX_REPEATS)
        else:
            last = groups.pop() if piece[0] == ")" and len(groups) > 1 else 1
        groups[-1] = max(groups[-1], last)
    return max(groups)


def _text_size(text: str) -> int:
    size = len(text) // _CHARACTERS_PER_UNIT
    return size if size > MAX_SCHEMA_SIZE else size + len(_COSTLY_TEXT.findall(text))


def _can_end(subschema: Subschema, finite: set[Subschema]) -> bool:
    """Returns whether a value of finite depth fits, given the subschemas for which that is known."""
    keywords = subschema.keywords

    def held(keyword: str, kind: type) -> Any:
        return keywords[keyword] if isinstance(keywords.get(keyword), kind) else kind()

    def ends(value: Any) -> bool:
        return not isinstance(value, Subschema) or value in finite

    needed = [subschema.target, *held("allOf", list)]
    if keywords.get("type") == "object":
        needed += map(held("properties", dict).get, held("required", list))
    if keywords.get("type") == "array" and keywords.get("minItems") and "prefixItems" not in keywords:
        needed.append(keywords.get("items"))
    return all(map(ends, needed)) and any(map(ends, held("anyOf", list) or [True]))


def _named_schemas(root: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Returns the schemas that have an `$id` or an `$anchor`, by the reference that names them."""
    named = {}
    pending: list[Any] = [root]
    for value in pending:
        if isinstance(value, Mapping):
            if isinstance(value.get("$id"), str):
                named[value["$id"].removesuffix("#")] = value
            if isinstance(value.get("$anchor"), str):
                named["#" + value["$anchor"]] = value
        children = value.values() if isinstance(value, Mapping) else value
        pending += (child for child in children if isinstance(child, dict | list))
    return named


def _is_resource(source: Mapping[str, Any]) -> bool:
    return isinstance(source.get("$id"), str) and not source["$id"].startswith("#")
