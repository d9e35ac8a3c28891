"""Digests of code that ignore comments, docstrings, layout and the place in the file."""

from __future__ import annotations

import ast
import copy
import functools
import hashlib
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

# Syntax digests by bytecode digest. A saved plan carries them, since its script may be gone or edited.
KNOWN: dict[str, str] = {}


def digest(data: Any) -> str:
    return hashlib.sha256(data.encode(errors="replace") if isinstance(data, str) else data).hexdigest()[:16]


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions, classes and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def code_digest(code: CodeType) -> str:
    """Of a function's source, or of its bytecode where the source is missing or is not what runs."""
    compiled = _bytecode_digest(code)
    if compiled not in KNOWN:
        linecache.checkcache(code.co_filename)
        node = _definition(code, compiled, "".join(linecache.getlines(code.co_filename)))
        KNOWN[compiled] = compiled if node is None else tree_digest(node)
    return KNOWN[compiled]


def outdated(code: CodeType) -> bool:
    """Whether a function's file no longer holds the code that runs."""
    linecache.checkcache(code.co_filename)
    parsed = _parse("".join(linecache.getlines(code.co_filename)))
    return parsed is None or _bytecode_digest(code) not in map(_bytecode_digest, parsed[1])


def tree_digest(tree: ast.AST) -> str:
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module)
            and ast.get_docstring(node) is not None
        ):
            node.body = node.body[1:] or [ast.Pass()]
    # Defaults are left out here: their values are described, and may differ where the bytecode does not.
    if isinstance(tree, ast.FunctionDef | ast.Lambda):
        tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
        for argument in ast.walk(tree.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
    if isinstance(tree, ast.FunctionDef):
        tree.name, tree.decorator_list, tree.returns = "f", [], None
    return digest(ast.unparse(tree))


def _bytecode_digest(code: CodeType) -> str:
    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _bytecode_digest(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_argcount)
    return digest(repr((code.co_code, code.co_exceptiontable, names, list(map(constant, code.co_consts)))))


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> tuple[ast.Module, list[CodeType]] | None:
    try:
        return ast.parse(text), list(nested(compile(text, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return None


def _definition(code: CodeType, compiled: str, text: str) -> ast.AST | None:
    """The definition in `text` that compiles to the same bytecode as `code`."""
    parsed = _parse(text)
    if parsed is None:
        return None
    tree, codes = parsed
    twin = next((c for c in codes if c.co_name == code.co_name and _bytecode_digest(c) == compiled), None)
    if twin is None:
        return None
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in twin.co_positions()
        if line and end_line and column is not None and end_column
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == twin.co_name:
            if min([node.lineno, *(part.lineno for part in node.decorator_list)]) == twin.co_firstlineno:
                return node
        elif isinstance(node, ast.Lambda) and (node.lineno, twin.co_name) == (
            twin.co_firstlineno,
            "<lambda>",
        ):
            # A line may hold several lambdas: ours is the one whose body an instruction spans.
            body = node.body
            if ((body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)) in spans:
                return node
    return None
