"""Write docs/api.md from the docstrings. Run `python -m docs.build_api`."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docstring_parser import numpydoc

import nearkin
import nearkin.distributed

PAGE = Path(__file__).with_name("api.md")


def _line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


def _signature(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def _render_methods(owner: type) -> Iterator[str]:
    for name, method in inspect.getmembers(owner, inspect.isfunction):
        if not name.startswith("_") and method.__module__.startswith("nearkin"):
            parsed = numpydoc.parse(inspect.getdoc(method) or "")
            shapes = "; ".join(_line(result.type_name) for result in parsed.many_returns)
            returns = f" Returns {shapes}." if shapes not in ("", "self") else ""
            yield f"- {_signature(name, method)}: {_line(parsed.short_description)}{returns}"


def _render_entry(name: str, value: Any) -> Iterator[str]:
    parsed = numpydoc.parse(inspect.getdoc(value))
    yield from (f"\n## {name}\n", _signature(name, value), f"\n{parsed.description.strip()}")
    for kind, title in ("param", "Parameter"), ("attribute", "Attribute"):
        if items := [item for item in parsed.params if item.args[0] == kind]:
            yield f"\n| {title} | Type | Meaning |\n|---|---|---|"
            for item in items:
                yield f"| `{item.arg_name}` | {_line(item.type_name)} | {_line(item.description)} |"
    for result in parsed.many_returns:
        yield f"\nReturns {_line(result.type_name)}. {_line(result.description)}".rstrip()
    if inspect.isclass(value):
        yield from ("", *_render_methods(value))


def build() -> str:
    public = {name: getattr(nearkin, name) for name in nearkin.__all__}
    public |= {
        f"distributed.{name}": getattr(nearkin.distributed, name)
        for name in nearkin.distributed.__all__
    }
    lines = [
        "# API reference\n",
        "Built from the docstrings by `python -m docs.build_api`. Every name is in `nearkin`.",
        "Estimators also have scikit-learn's `get_params`, `set_params` and `score` or",
        "`fit_transform`. `help()` on a method describes its parameters.\n",
        ", ".join(f"[{name}](#{name.lower().replace('.', '')})" for name in public),
    ]
    lines += [line for name, value in public.items() for line in _render_entry(name, value)]
    return "\n".join(lines).rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
