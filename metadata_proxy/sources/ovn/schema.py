"""Declare the columns that are read, so that no schema has to be fetched.

The southbound schema is larger than all the rows that one host needs. References are declared as
plain UUIDs, since the rows that they name are mostly not replicated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# A row has its columns and `_uuid`. A map is a dict, and a set or an optional value is a list.
Row = Mapping[str, Any]
Rows = Mapping[str, Sequence[Row]]
# A clause is [column, function, value], as in RFC 7047, section 5.1.
Clause = list[Any]
Operation = Mapping[str, Any]

STRING, INTEGER = "string", "integer"
STRING_MAP = {"key": "string", "value": "string", "min": 0, "max": "unlimited"}


def set_of(kind: str) -> dict[str, Any]:
    return {"key": kind, "min": 0, "max": "unlimited"}


def optional(kind: str) -> dict[str, Any]:
    return {"key": kind, "min": 0, "max": 1}


def ovsdb_map(pairs: Mapping[str, str]) -> list[Any]:
    return ["map", [list(each) for each in sorted(pairs.items())]]


def set_keys(table: str, where: Clause, keys: Mapping[str, str | None]) -> Operation:
    """An operation that changes only these keys of `external_ids`. None deletes a key."""
    kept = {key: value for key, value in keys.items() if value is not None}
    mutations = [
        ["external_ids", "delete", ["set", sorted(keys)]],
        ["external_ids", "insert", ovsdb_map(kept)],
    ]
    return {"op": "mutate", "table": table, "where": [where], "mutations": mutations}


@dataclass(frozen=True)
class Database:
    """A database's name, and the types of the wanted columns by table."""

    name: str
    tables: Mapping[str, Mapping[str, Any]]

    def schema(self) -> dict[str, Any]:
        tables = {
            table: {"columns": {name: {"type": kind} for name, kind in columns.items()}}
            for table, columns in self.tables.items()
        }
        return {"name": self.name, "tables": tables}
