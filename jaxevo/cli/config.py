"""Read a TOML config with its `--set` changes, and write the resolved one."""

import json
import re
import tomllib
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxevo.cli.bench_schema import BenchConfig
from jaxevo.cli.errors import find_closest, suggest_name
from jaxevo.cli.fields import VERSION, CommandLineText, Table
from jaxevo.cli.schema import RunConfig

MAX_BYTES = 2**20

_LENGTH_KEYS = ("run.generations", "run.evaluations")


def read_config[T: (RunConfig, BenchConfig)](
    schema: type[T], path: Path, settings: Sequence[str] = ()
) -> T:
    """The checked config, in which every path is absolute."""
    tables = _read_toml(path)
    _check_command(path, tables, "run" if schema is RunConfig else "bench")
    if isinstance(version := tables.get("version"), int) and version != VERSION:
        raise ValueError(f"{path} has version {version}, and this jaxevo reads version {VERSION}.")
    _apply_settings(settings, tables, schema)
    try:
        return schema.model_validate(tables, context=path.parent)
    except ValidationError as error:
        keys = _list_keys(schema, tables)
        messages = dict(_describe_error(each, keys) for each in reversed(error.errors()))
        source = f"{path} with the command line's changes" if settings else path
        raise ValueError("\n  ".join([f"{source}:", *reversed(messages.values())])) from None


def to_toml(config: Table) -> str:
    """The text that `read_config` reads back as `config`, from any directory."""
    return "\n".join(_format_lines(config.get_values(), ())) + "\n"


def _read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of 1 MiB for a config.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. A config is TOML, saved as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}.{_format_hint(text, error)}") from None


def _format_hint(text: str, error: Exception) -> str:
    """Return the invalid line with invisible characters escaped, and a hint on TOML syntax."""
    match = re.search(r"at line (\d+)", str(error))
    if match is None:
        return ""
    line = text.split("\n")[int(match[1]) - 1].strip()
    rule = 'Write values as in: a = "text", b = true, c = 0.5, d = 20_000, e = [1, 2].'
    if "\\" in line:
        rule = "Put a Windows path in single quotes."
    return f"\n  {line!r:.100}" + (f"\n{rule}" if "=" in line else "")


def _check_command(path: Path, tables: dict[str, Any], command: str) -> None:
    markers = {"run": "problem", "bench": "problems"}
    commands = [name for name, table in markers.items() if table in tables]
    if commands and command not in commands:
        other = commands[0]
        raise ValueError(f"{path} has [{markers[other]}], so it is a config for `jaxevo {other}`.")


def _list_keys(annotation: Any, content: Any, prefix: str = "") -> list[str]:
    """The dotted name of every table and key that `content` may have."""
    keys, content = [], content if isinstance(content, dict) else {}
    if typing.get_origin(annotation) is dict:
        fields = [(label, typing.get_args(annotation)[1]) for label in content]
    else:
        tables = _find_tables(annotation)
        tables = [table for table in tables if _get_kind(table) == content.get("kind")] or tables
        fields = [(name, x.annotation) for each in tables for name, x in each.model_fields.items()]
    for name, inner in fields:
        keys += [prefix + name, *_list_keys(inner, content.get(name), f"{prefix}{name}.")]
    return list(dict.fromkeys(keys))


def _find_tables(annotation: Any) -> list[type[Table]]:
    if isinstance(annotation, type) and issubclass(annotation, Table):
        return [annotation]
    return [table for part in typing.get_args(annotation) for table in _find_tables(part)]


def _get_kind(table: type[Table]) -> str | None:
    field = table.model_fields.get("kind")
    return field and typing.get_args(field.annotation)[0]


def _apply_settings(settings: Sequence[str], tables: dict[str, Any], schema: type[Table]) -> None:
    changes = []
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or not key:
            raise ValueError(f"--set takes KEY=VALUE, such as run.generations=50, not {setting!r}.")
        keys = _list_keys(schema, tables)
        matches = [known for known in keys if known.endswith(f".{key}")]
        key = matches[0] if len(matches) == 1 and key not in keys else key
        _set_key(tables, key, _parse_value(text))
        changes.append(key)
    # These are two units of a run's length, so the file's must not limit the command line's.
    if set(changes) & set(_LENGTH_KEYS):
        for key in set(_LENGTH_KEYS) - set(changes):
            _set_key(tables, key, None)
    if schema is BenchConfig and "evaluations" in changes and "evaluations" in tables:
        problems = tables.get("problems")
        for label, table in problems.items() if isinstance(problems, dict) else ():
            if isinstance(table, dict) and f"problems.{label}.evaluations" not in changes:
                table.pop("evaluations", None)


def _set_key(table: Any, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for part in parents:
        table = table.setdefault(part, {})
        if not isinstance(table, dict):
            raise ValueError(f"--set {key}: {part} is not a table.")
    if value is None:
        table.pop(last, None)
    else:
        table[last] = value


def _parse_value(text: str) -> Any:
    """A TOML value, or else the text itself. Empty text removes the key."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = {"": None, "True": True, "False": False}.get(text, text)
    return CommandLineText(value) if isinstance(value, str) else value


def _describe_error(error: ErrorDetails, keys: list[str]) -> tuple[str, str]:
    """Return the invalid key and its error message."""
    key = ""
    for part in error["loc"]:  # This includes pydantic's names for union members.
        if (longer := f"{key}.{part}".lstrip(".")) in keys:
            key = longer
    match error["type"]:
        case "extra_forbidden":
            name = str(error["loc"][-1])
            unknown = f"{key}.{name}".lstrip(".")
            return unknown, f"{unknown} is not a key. {_suggest_key(name, key, keys)}"
        case "missing":
            return key, f"{key} is missing."
        case "union_tag_not_found":
            return key, f'{key}.kind is missing: write a line such as kind = "function".'
        case "union_tag_invalid":
            details = error.get("ctx", {})
            tag, kinds = details["tag"], re.findall(r"[\w-]+", details["expected_tags"])
            return key, f"{key}.kind cannot be {tag!r}. {suggest_name(tag, kinds)}"
        case "value_error":
            return key, f"{key} {error['msg'].removeprefix('Value error, ')}."
        case "model_type" | "model_attributes_type" | "dict_type":
            return key, f"{key} should be a table, [{key}], but it is {error['input']!r:.60}."
        case _:
            expected = error["msg"].removeprefix("Input ")
            return key, f"{key} {expected}, but it is {error['input']!r:.60}."


def _suggest_key(name: str, table: str, keys: list[str]) -> str:
    """The nearest key of this table, or of another where this one has nothing like it."""
    parts = [key.rpartition(".") for key in keys]
    siblings = [leaf for prefix, _, leaf in parts if prefix == table]
    tables = {leaf: prefix for prefix, _, leaf in parts} | dict.fromkeys(siblings, table)
    match = find_closest(name, tables)
    if match is None:
        return suggest_name(name, siblings)
    if table and not tables[match]:
        return f"Did you mean {match}, above the first table?"
    return f"Did you mean {f'{tables[match]}.{match}'.lstrip('.')}?"


def _format_lines(table: dict[str, Any], prefix: tuple[str, ...]) -> list[str]:
    values = {key: value for key, value in table.items() if not isinstance(value, dict)}
    lines = [f"{key} = {_format_literal(value)}" for key, value in values.items()]
    for key in (key for key in table if key not in values):
        inner = (*prefix, key if key.isascii() and key.isidentifier() else _format_literal(key))
        lines += ["", f"[{'.'.join(inner)}]", *_format_lines(table[key], inner)]
    return lines


def _format_literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_literal, value))}]"
    # JSON's strings, integers and booleans are TOML's too, but its infinity is not.
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
