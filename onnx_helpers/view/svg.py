"""The SVG that every picture is made of. Lines and text take the page's colour, and fills are translucent."""

from html import escape
from typing import NamedTuple

from ..core.text import one_line, printable

BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#3b82f6", "#f97316", "#16a34a", "#e11d48", "#a855f7", "#8b8b8b"
FONT = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace"  # so that widths are known without a browser


class Drawing(NamedTuple):
    """SVG elements, and the room that they take from (0, 0)."""

    markup: str
    width: float
    height: float

    def at(self, x: float, y: float) -> str:
        """The elements, moved."""
        return f'<g transform="translate({x:.1f} {y:.1f})">{self.markup}</g>'


def escaped(words: str) -> str:
    """Words that stay text in XML and HTML."""
    return escape(printable(words)).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")


def shortened(words: str, most: int) -> str:
    """At most `most` characters on one line. The end of a name says the most, so that stays."""
    words = one_line(words)
    return words if len(words) <= most else "…" + words[1 - most :]


def text_width(words: str, size: float) -> float:
    """How wide a line is."""
    return sum(1.0 if ord(letter) >= 0x2E80 else 0.61 for letter in words) * size


def text(words: str, x: float, y: float, size: float, *, anchor: str = "middle", bold: bool = False) -> str:
    """A line of text, centred on `y`."""
    style = 'font-weight="bold"' if bold else 'opacity="0.8"'
    position = f'x="{x:.1f}" y="{y + size * 0.35:.1f}" font-size="{size}" text-anchor="{anchor}"'
    return f'<text {position} fill="currentColor" {style}>{escaped(one_line(words))}</text>'


def rectangle(
    x: float, y: float, width: float, height: float, colour: str, *, radius: float = 5, fill: float = 0.18
) -> str:
    """A tinted rectangle with an outline."""
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" rx="{radius}"'
    return f'<rect {place} fill="{colour}" fill-opacity="{fill}" stroke="{colour}"/>'


def line(path: str, colour: str = "currentColor", opacity: float = 0.5, width: float = 1.2) -> str:
    """A stroked path."""
    return f'<path d="{path}" fill="none" stroke="{colour}" stroke-opacity="{opacity}" stroke-width="{width}"/>'


def hovering(markup: str, tip: str) -> str:
    """Elements that show `tip` under the pointer."""
    return f"<g><title>{escaped(tip)}</title>{markup}</g>"


def legend(colours: dict[str, str]) -> Drawing:
    """A row of swatches with their meanings."""
    markup, x = "", 0.0
    for meaning, colour in colours.items():
        markup += rectangle(x, 2, 12, 12, colour, radius=2, fill=0.4) + text(meaning, x + 17, 8, 11, anchor="start")
        x += 32 + text_width(meaning, 11)
    return Drawing(markup, x, 16 if colours else 0)


def heading(words: str) -> Drawing:
    """A title."""
    words = shortened(words, 100)
    return Drawing(text(words, 0, 8, 13, anchor="start", bold=True), text_width(words, 13), 16)


def stacked(*drawings: Drawing) -> Drawing:
    """One under the other, centred."""
    width, markup, y = max(each.width for each in drawings), "", 0.0
    for each in (each for each in drawings if each.height):
        markup += each.at((width - each.width) / 2, y)
        y += each.height + 14
    return Drawing(markup, width, y - 14)


def side_by_side(left: Drawing, right: Drawing) -> Drawing:
    """Two drawings with their tops level."""
    markup = left.markup + right.at(left.width + 48, 0)
    return Drawing(markup, left.width + 48 + right.width, max(left.height, right.height))
