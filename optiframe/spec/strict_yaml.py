"""Safe YAML without its traps: duplicate keys, octal and base-60 numbers, and alias bombs."""

import re
from typing import Any

import yaml

from optiframe.base.fields import MAX_DEPTH, MAX_VALUES, SPLIT_TUPLE, too_large
from optiframe.errors import SpecError

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        self.checked: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if node not in self.checked:  # The keys that `<<` merges in are not duplicates.
            self.checked.add(node)
            _refuse_duplicates(node)
        super().flatten_mapping(node)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if re.fullmatch(r"[-+]?\d[\d_]*", node.value):
            if len(node.value) > 1000:  # Python may refuse to convert so many digits.
                raise too_large(f"line {node.start_mark.line + 1}")
            return int(node.value.replace("_", ""))
        if node.tag.endswith("float") and ":" not in node.value:
            return self.construct_yaml_float(node)
        return node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_yaml_seq)


def _refuse_duplicates(node: yaml.MappingNode) -> None:
    seen = set()
    for key, value in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                where = f"{key.value!r} on line {key.start_mark.line + 1}"
                hint = f".{SPLIT_TUPLE}" if node.flow_style and value.value == "" else ""
                raise SpecError(f"duplicate key {where}{hint}")
            seen.add(key.value)


def loads(raw: bytes) -> Any:
    try:
        _check_size(raw)
        return yaml.load(raw, _Loader)
    except yaml.reader.ReaderError as error:
        raise SpecError(f"byte {error.position}: {error.reason}; save the file as UTF-8") from None
    except yaml.YAMLError as error:
        raise SpecError("not valid YAML: " + " ".join(str(error).split())) from None


def dumps(data: Any) -> str:
    return yaml.safe_dump(data, sort_keys=False)


def _check_size(raw: bytes) -> None:
    """Measure the document as its aliases would expand it, before anything is built."""
    total = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(raw, _SafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = total - start
            continue
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(unclosed) > MAX_DEPTH:
            raise SpecError(f"the spec is nested deeper than {MAX_DEPTH} levels")
        if total > MAX_VALUES:
            raise SpecError(f"the spec, with its aliases, expands to more than {MAX_VALUES} values")
