"""Reads quoted functions from the source, so that a lesson cannot drift from the code."""

import inspect
import re
import textwrap
from typing import Any

from tilescope.app.blocks import Block
from tilescope.app.shipped import shipped
from tilescope.spec.errors import InputError


def code(text: str, caption: str = "") -> Block:
    return Block("code", "", {"text": textwrap.dedent(text).strip("\n").rstrip(), "caption": caption})


def quoted(source: Any) -> Block:
    """`source` is a Python function, or a C one as "file.c:name"."""
    if isinstance(source, str):
        file, _, name = source.partition(":")
        return code(c_function(file, name), f"kernels_c/{file}")
    text = re.sub(r"^@app\.function.*\n", "", inspect.getsource(source))
    is_ours = source.__module__.startswith("tilescope.")
    return code(text, f"{source.__module__}: {source.__qualname__}" * is_ours)


def c_function(file: str, name: str) -> str:
    """Its definition, with the comment above it, however it is formatted."""
    text = (shipped("kernels_c") / file).read_text(encoding="utf-8")
    comment = r"(?:^/\*(?:(?!\*/).)*\*/\n)?"
    head = re.search(rf"{comment}^\w[\w\s*]*?\b{re.escape(name)}\([^;{{]*\{{", text, re.MULTILINE | re.DOTALL)
    depth = 1
    for brace in re.finditer("[{}]", text[head.end() :]) if head else ():
        depth += 1 if brace[0] == "{" else -1
        if head and not depth:
            return text[head.start() : head.end() + brace.end()]
    raise InputError(f"kernels_c/{file} defines no function {name}; quote one that it does")
