"""Digests of code that ignore comments, docstrings, formatting and the position in the file."""

from __future__ import annotations

import ast
import copy
import functools
import hashlib
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

# The digest of each function's source, by the digest of its bytecode. A saved plan carries them, since its
# script may be gone or edited by the time that it is loaded.
SOURCE_DIGESTS: dict[str, str] = {}


def digest(data: Any) -> str:
    """Return a short digest of text or bytes."""
    if isinstance(data, str):
        data = data.encode(errors="replace")
    return hashlib.sha256(data).hexdigest()[:16]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of the functions, classes and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def code_digest(code: CodeType) -> str:
    """Return a digest of a function's source, or of its bytecode if the source is missing or edited."""
    bytecode_digest = _bytecode_digest(code)
    if bytecode_digest not in SOURCE_DIGESTS:
        definition = _find_definition(code)
        SOURCE_DIGESTS[bytecode_digest] = bytecode_digest if definition is None else tree_digest(definition)
    return SOURCE_DIGESTS[bytecode_digest]


def is_outdated(code: CodeType) -> bool:
    """Return whether a function's file no longer holds the code that runs."""
    _, codes_in_file = _parse(_current_source(code))
    return _bytecode_digest(code) not in map(_bytecode_digest, codes_in_file)


def tree_digest(tree: ast.AST) -> str:
    """Return a digest of a parsed module, function or lambda."""
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module):
            continue
        if ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    if isinstance(tree, ast.FunctionDef | ast.Lambda):
        # Defaults are described by their values instead, which may differ where the source does not.
        tree.args.defaults = []
        tree.args.kw_defaults = [None] * len(tree.args.kwonlyargs)
        for argument in ast.walk(tree.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
    if isinstance(tree, ast.FunctionDef):
        tree.name = "f"
        tree.decorator_list = []
        tree.returns = None
    return digest(ast.unparse(tree))


def _bytecode_digest(code: CodeType) -> str:
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_argcount)
    constants = [_constant_text(constant) for constant in code.co_consts]
    return digest(repr((code.co_code, code.co_exceptiontable, names, constants)))


def _constant_text(constant: Any) -> Any:
    if isinstance(constant, CodeType):
        return _bytecode_digest(constant)
    if isinstance(constant, frozenset):  # its order differs from one process to the next
        return sorted(map(repr, constant))
    return repr(constant)


def _current_source(code: CodeType) -> str:
    """Return the text of the file, or notebook cell, from which `code` came, as it is now."""
    linecache.checkcache(code.co_filename)
    return "".join(linecache.getlines(code.co_filename))


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> tuple[ast.Module, list[CodeType]]:
    """Return the tree of `source` and all its code objects. Source that does not compile has none."""
    try:
        return ast.parse(source), list(nested_code(compile(source, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return ast.parse(""), []


def _find_definition(code: CodeType) -> ast.AST | None:
    """Return the function or lambda in the file of `code` that compiles to the same bytecode."""
    tree, codes_in_file = _parse(_current_source(code))
    wanted = _bytecode_digest(code)
    same_name = (each for each in codes_in_file if each.co_name == code.co_name)
    # Its line numbers are those of the file as it is now.
    compiled = next((each for each in same_name if _bytecode_digest(each) == wanted), None)
    if compiled is None:
        return None
    return next((node for node in ast.walk(tree) if _defines(node, compiled)), None)


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return node.name == code.co_name and first_line == code.co_firstlineno
    if not isinstance(node, ast.Lambda) or code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    # A line may hold several lambdas. The right one has a body that one of the instructions spans exactly.
    body = node.body
    return (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset) in code.co_positions()
