"""Facts and tables as aligned text or as HTML. Users' text is never markup or control codes."""

import html
from collections.abc import Iterable
from typing import NamedTuple, TextIO

from nearkin.display.formatting import escape_control_characters

_MAX_UNSCROLLED_ROWS = 32


class TextTable(NamedTuple):
    """Rows of strings under a header. Columns align right, except those in `left_aligned`."""

    header: list[str]
    rows: list[list[str]]
    left_aligned: tuple[int, ...] = (0,)


Facts = list[tuple[str, str]]
Block = str | Facts | TextTable


def print_blocks(blocks: Iterable[Block], stream: TextIO) -> None:
    print(format_blocks(blocks), file=stream)


def format_blocks(blocks: Iterable[Block]) -> str:
    """Join blocks with a blank line between them. Nothing is wrapped or truncated."""
    return "\n\n".join(map(_format_block, blocks))


def render_blocks(blocks: Iterable[Block]) -> str:
    """Return HTML for a notebook. It sets no color, so it follows a light or a dark theme."""
    # These classes stop MathJax 2 and 3 from reading "$5 to $10" as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_render_block, blocks))}</div>'


def _render_block(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{_escape_text(block)}</p>"
    head = ""
    if isinstance(block, TextTable):
        head = f"<thead>{_render_row(block.header, block.left_aligned, 'th', 'th')}</thead>"
        rows = [_render_row(row, block.left_aligned, "td", "td") for row in block.rows]
    else:
        rows = [_render_row(fact, (0, 1), "th", "td") for fact in block]
    limit = "; max-height: 30em" * (len(rows) > _MAX_UNSCROLLED_ROWS)
    return (
        f'<div style="overflow: auto{limit}"><table style="margin: 0 0 1em; table-layout: auto">'
        f"{head}<tbody>{''.join(rows)}</tbody></table></div>"
    )


def _render_row(
    texts: Iterable[str], left_aligned: tuple[int, ...], first_tag: str, other_tag: str
) -> str:
    cells = []
    for index, text in enumerate(texts):
        tag = other_tag if index else first_tag
        side = "left" if index in left_aligned else "right"
        cells.append(f'<{tag} style="text-align: {side}">{_escape_text(text)}</{tag}>')
    return f"<tr>{''.join(cells)}</tr>"


def _escape_text(text: str) -> str:
    return html.escape(escape_control_characters(text))


def _format_block(block: Block) -> str:
    from rich.cells import cell_len  # the estimators import this module, and seldom print

    if isinstance(block, str):
        return escape_control_characters(block)
    if isinstance(block, TextTable):
        rows, left_aligned = [block.header, *block.rows], block.left_aligned
    else:
        rows, left_aligned = [list(fact) for fact in block], (0, 1)
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        texts = [escape_control_characters(text) for text in column]
        width = max(map(cell_len, texts))  # a Chinese character is two terminal cells wide
        padded = [(text, " " * (width - cell_len(text))) for text in texts]
        columns.append(
            [text + pad if index in left_aligned else pad + text for text, pad in padded]
        )
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
