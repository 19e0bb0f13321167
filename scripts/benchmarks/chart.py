"""A small SVG bar chart: a grid of panels, in which those of a row share a scale."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

_COLUMN, _LABELS, _BARS, _ROW = 450, 120, 270, 22
_LEAST_WIDTH = 740  # for the captions
_OURS, _THEIRS = "#2563eb", "#94a3b8"


@dataclass(frozen=True)
class Panel:
    title: str
    bars: Mapping[str, float]
    limit: float | None = None


def draw(captions: Sequence[str], rows: Sequence[Sequence[Panel]]) -> str:
    shapes, y = [], 8
    for row in rows:
        scale = _BARS / max(max(panel.limit or 0, *panel.bars.values()) for panel in row)
        for column, panel in enumerate(row):
            shapes += _panel(panel, column * _COLUMN, y, scale)
        y += _ROW * (2 + max(len(panel.bars) for panel in row))
    for caption in captions:
        shapes.append(_text(12, y, caption, 'font-size="11"'))
        y += 16
    width = max(_LEAST_WIDTH, _COLUMN * max(map(len, rows)))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y + 12}" '
        'font-family="sans-serif" font-size="13" fill="#0f172a">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'  # for dark pages
    return "\n".join([opening, background, *shapes, "</svg>\n"])


def _panel(panel: Panel, x: int, y: int, scale: float) -> Iterator[str]:
    yield _text(x + 12, y, panel.title, 'font-weight="bold"')
    left, top, height = x + _LABELS, y + _ROW, _ROW * len(panel.bars)
    if panel.limit:
        edge = round(left + panel.limit * scale)
        yield f'<path d="M{edge} {top}v{height}" stroke="#475569" stroke-dasharray="4 3"/>'
        style = 'text-anchor="middle" font-size="11"'
        yield _text(edge, top + height - 4, f"limit {panel.limit:,.0f}", style)
    for name, value in panel.bars.items():
        width, colour = round(value * scale), _OURS if name.startswith("Shardwell") else _THEIRS
        yield _text(left - 8, top, name, 'text-anchor="end"')
        yield f'<rect x="{left}" y="{top + 3}" width="{width}" height="16" fill="{colour}"/>'
        yield _text(left + width + 6, top, f"{value:,.0f}")
        top += _ROW


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y + 15}" {style}>{escape(text)}</text>'
