"""A small SVG bar chart: a panel for each workload, each drawn to the scale of its own limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _LABELS, _BARS, _ROW = 640, 130, 440, 22
_OURS, _THEIRS = "#2563eb", "#94a3b8"


@dataclass(frozen=True)
class Panel:
    title: str
    bars: Mapping[str, float]
    limit: float


def draw(caption: str, panels: Sequence[Panel]) -> str:
    shapes, y = [], 8
    for panel in panels:
        scale = _BARS / max(panel.limit, *panel.bars.values())
        edge = round(_LABELS + panel.limit * scale)
        shapes.append(_text(12, y, panel.title, 'font-weight="bold"'))
        shapes.append(_text(edge, y, f"limit {panel.limit:,.0f}", 'text-anchor="middle"'))
        y += _ROW
        height = _ROW * len(panel.bars)
        shapes.append(f'<path d="M{edge} {y}v{height}" stroke="#475569" stroke-dasharray="4 3"/>')
        for name, value in panel.bars.items():
            width, colour = round(value * scale), _OURS if name.startswith("Shardwell") else _THEIRS
            shapes += [
                _text(_LABELS - 8, y, name, 'text-anchor="end"'),
                f'<rect x="{_LABELS}" y="{y + 3}" width="{width}" height="16" fill="{colour}"/>',
                _text(_LABELS + width + 6, y, f"{value:,.0f}"),
            ]
            y += _ROW
        y += _ROW // 2
    shapes.append(_text(12, y, caption, 'font-size="11"'))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + _ROW + 6}" '
        'font-family="sans-serif" font-size="13" fill="#0f172a">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'  # for dark pages
    return "\n".join([opening, background, *shapes, "</svg>\n"])


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y + 15}" {style}>{escape(text)}</text>'
