"""CPU per request over nginx's, as an SVG with a panel for each main workload."""

import math

from .results import Result
from .stats import Spread
from .workloads import WORKLOADS

PROXIES = {
    "tagway": "tagway",
    "nginx": "nginx",
    "haproxy": "HAProxy",
    "traefik": "Traefik",
    "caddy": "Caddy",
}
CHARTED = ["1k", "browser", "64k", "upload", "upstream-tls", "h2", "grpc", "handshake"]
MARGIN, TOP = 20, 66
PANEL_WIDTH, PANEL_HEIGHT = 390, 146
LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 66, 256, 21
# Longer bars are cut off, so that one slow proxy does not flatten the rest.
LARGEST_SCALE = 8

# The chart brings its own background, since it cannot know the page's.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 16px } .title, .heading, text.tagway { font-weight: 600 }
.note { fill: #59636e } .page { fill: #fff } line { stroke: #1f2328 }
.one { stroke-dasharray: 2 3; opacity: .5 }
.bar { fill: #b6bfc9 } .bar.tagway { fill: #3b8eea }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9198a1 } .page { fill: #0d1117 }
  line { stroke: #e6edf3 } .bar { fill: #4d5763 }
}
"""


def text(x: float, y: float, content: str, style: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" class="{style}">{content}</text>'


def line(x1: float, y1: float, x2: float, y2: float, style: str = "spread") -> str:
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" class="{style}"/>'


def panel(title: str, ratios: dict[str, Spread], scale: float) -> list[str]:
    def x(ratio: float) -> float:
        return LABEL_WIDTH + BAR_WIDTH * min(ratio, scale) / scale

    shapes = [text(0, 12, title, "heading")]
    for row, (name, ratio) in enumerate(ratios.items()):
        y = 22 + row * ROW_HEIGHT
        size = f'width="{x(ratio.median) - x(0):.1f}" height="16"'
        shapes.append(text(0, y + 13, PROXIES[name], name))
        shapes.append(f'<rect x="{x(0)}" y="{y}" {size} rx="2" class="bar {name}"/>')
        shapes.append(line(x(ratio.low), y + 8, x(ratio.high), y + 8))
        label = f"{'→ ' if ratio.median > scale else ''}{ratio.median:.2f}"
        shapes.append(text(max(x(ratio.high), x(1)) + 6, y + 13, label, name))
    return [*shapes, line(x(1), 19, x(1), 20 + len(ratios) * ROW_HEIGHT, "one")]


def svg(results: dict[str, Result]) -> str | None:
    """None if nothing was measured beside nginx."""
    panels = {}
    for workload in CHARTED:
        result = results.get(workload, Result())
        ratios = {name: r for name in PROXIES if (r := result.over(name, "nginx", "cpu_us"))}
        if ratios:
            panels[WORKLOADS[workload].title] = ratios
    if not panels:
        return None
    scale = min(LARGEST_SCALE, max(r.high for ratios in panels.values() for r in ratios.values()))
    width = 2 * (MARGIN + PANEL_WIDTH)
    height = TOP + math.ceil(len(panels) / 2) * PANEL_HEIGHT
    title = "CPU per request, as a multiple of nginx's"
    note = "Shorter is better. Bars are medians of paired rounds; lines span the middle half."
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" role="img">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect width="{width}" height="{height}" rx="6" class="page"/>',
        text(MARGIN, 28, title, "title"),
        text(MARGIN, 48, note, "note"),
    ]
    for number, (heading, ratios) in enumerate(panels.items()):
        x, y = MARGIN + number % 2 * PANEL_WIDTH, TOP + number // 2 * PANEL_HEIGHT
        shapes += [f'<g transform="translate({x} {y})">', *panel(heading, ratios, scale), "</g>"]
    return "\n".join([*shapes, "</svg>\n"])
