"""``where``: which documents a chunk may retrieve, by their kept fields.

The text is parsed and never run, because it is stored in a folder that may come from someone else.
"""

import ast
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.database.chunk_table import ChunkTable
from workbench.errors import InvalidValue

_OPERATORS = {
    ast.Lt: (operator.lt, "less", ast.Gt),
    ast.LtE: (operator.le, "less_equal", ast.GtE),
    ast.Gt: (operator.gt, "greater", ast.Lt),
    ast.GtE: (operator.ge, "greater_equal", ast.LtE),
    ast.Eq: (operator.eq, "equal", ast.Eq),
    ast.NotEq: (operator.ne, "not_equal", ast.NotEq),
}
_FORM = """compare kept fields, as in "neighbor.year < query.year and neighbor.source in ('wiki', 'news')\""""


@dataclass(frozen=True)
class _Clause:
    """A neighbor's field, compared with the query's field or else with a value."""

    field: str
    operator: type[ast.cmpop]
    query_field: str | None
    value: Any = None


def _field(node: ast.expr, owner: str) -> str | None:
    if isinstance(node, ast.Subscript) and ast.unparse(node.value) == owner and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    first, _, rest = ast.unparse(node).partition(".")
    return rest if isinstance(node, ast.Attribute) and first == owner else None


def _clause(left: ast.expr, kind: type[ast.cmpop], right: ast.expr) -> _Clause:
    if not _field(left, "neighbor") and kind in _OPERATORS:
        left, kind, right = right, _OPERATORS[kind][2], left
    if not (field := _field(left, "neighbor")):
        raise ValueError
    if kind in _OPERATORS and (asked := _field(right, "query")):
        return _Clause(field, kind, asked)
    value = ast.literal_eval(right)
    is_list = isinstance(value, list | tuple | set)
    if value is None or kind not in ((ast.In, ast.NotIn) if is_list else _OPERATORS):
        raise ValueError
    return _Clause(field, kind, None, list(value) if is_list else value)


class Restriction:
    """A document that lacks a compared field is never allowed. A query that lacks one gets no neighbors."""

    def __init__(self, where: Any) -> None:
        try:
            tree = ast.parse(where.strip(), mode="eval").body
            parts: list[Any] = tree.values if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And) else [tree]
            self._clauses = [
                _clause(left, type(kind), right)
                for part in parts
                for left, kind, right in zip([part.left, *part.comparators], part.ops, part.comparators, strict=False)
            ]
        except (AttributeError, SyntaxError, TypeError, ValueError, RecursionError):
            raise InvalidValue(f"where={where!r:.200} is not valid; {_FORM}.") from None
        self.text = ast.unparse(tree)
        self.uses_query = any(clause.query_field for clause in self._clauses)

    def check_fields(self, neighbor_fields: Collection[str], query_fields: Collection[str]) -> None:
        for clause in self._clauses:
            for name, known in ((clause.field, neighbor_fields), (clause.query_field, query_fields)):
                if name is not None and name not in known:
                    raise InvalidValue(
                        f"where={self.text!r} needs the field {name!r}, and the corpus keeps {list(known) or 'none'}; "
                        f"build it with keep=[{name!r}]."
                    )

    def compile(self, database: ChunkTable, asking: ChunkTable | None) -> Callable[[Any, np.ndarray], np.ndarray]:
        """A function from the queries' rows, (query,), and the candidates' rows, (query, candidate), to a mask.

        Typed text has no fields. So without ``asking``, only the comparisons with a value apply.
        """
        import pyarrow as pa

        self.check_fields(
            database.fields, [clause.query_field or "" for clause in self._clauses] if asking is None else asking.fields
        )
        allowed, pairs = np.ones(len(database.documents), bool), []
        for clause in self._clauses:
            column = database.field(clause.field)
            try:
                if clause.query_field is None:
                    allowed &= _compared(column, clause)
                elif asking is not None:
                    ours, theirs = _ranks(column, asking.field(clause.query_field))
                    allowed &= ours > 0
                    pairs.append((ours, _OPERATORS[clause.operator][0], theirs, asking.owners))
            except (pa.ArrowException, ValueError) as error:
                raise InvalidValue(
                    f"where={self.text!r} cannot compare {clause.field!r}, which is {column.type} ({error}); compare "
                    "it with a value or a field of that type."
                ) from None
        if not allowed.any():
            raise InvalidValue(f"where={self.text!r} allows no document of the database; check its values.")

        def allows(queries: Any, rows: np.ndarray) -> np.ndarray:
            mask = allowed[documents := database.owners[rows]]
            for ours, compare, theirs, owners in pairs:
                asked = theirs[owners[queries]][:, None]
                mask = mask & (asked > 0) & compare(ours[documents], asked)
            return mask

        return allows


def _compared(column: Any, clause: _Clause) -> np.ndarray:
    import pandas as pd
    import pyarrow as pa
    import pyarrow.compute as pc

    values = pa.array(clause.value if isinstance(clause.value, list) else [clause.value])
    is_text = pa.types.is_string(values.type)
    if is_text and pa.types.is_timestamp(column.type) and column.type.tz:  # A time without a zone is in UTC.
        values = pa.array(pd.to_datetime(values.to_pylist(), utc=True, format="ISO8601"))
    # A date is typed as a string. A number is rounded like the field, so that 0.7 equals a float32's 0.7.
    if pa.types.is_temporal(column.type) or (pa.types.is_floating(column.type) and not is_text):
        values = values.cast(column.type)
    if clause.operator in _OPERATORS:
        mask = pc.call_function(_OPERATORS[clause.operator][1], [column, values[0]])
    else:
        mask = pc.equal(pc.is_in(column, values), clause.operator is ast.In)
    return np.asarray(pc.if_else(pc.is_null(column, nan_is_null=True), False, mask).to_numpy(zero_copy_only=False))


def _ranks(*columns: Any) -> list[np.ndarray]:
    """Each value's rank among those of all the columns, from 1, so that any type compares as a number. Null is 0."""
    import pyarrow as pa
    import pyarrow.compute as pc

    joined = pa.concat_tables([pa.table({"": column}) for column in columns], promote_options="permissive")[0]
    ranks = pc.if_else(pc.is_null(joined, nan_is_null=True), 0, pc.rank(joined, tiebreaker="dense").cast(pa.int64()))
    return np.split(ranks.to_numpy(), [len(columns[0])])
