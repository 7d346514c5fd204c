"""The benchmark's plot, as SVG."""

import math

COLOURS = {
    "octavo auto": "#0072b2",
    "modelopt entropy": "#d55e00",
    "modelopt max": "#e69f00",
    "onnxruntime MinMax": "#777",
}
LEFT, WIDTH, ROW = 90, 560, 36


def dots(divergences):
    """A row for each case, with a dot for each tool. `divergences` is keyed by (case, tool)."""
    cases = list(dict.fromkeys(case for case, _ in divergences))
    bottom = 40 + ROW * len(cases)

    def x(value):
        return round(LEFT + WIDTH * (math.log10(min(max(value, 1e-3), 10)) + 3) / 4, 1)

    def text(left, top, words, anchor="start"):
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{words}</text>'

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for at, (tool, colour) in enumerate(COLOURS.items()):
        parts += [
            f'<circle cx="{LEFT + 140 * at}" cy="16" r="6" fill="{colour}"/>',
            text(LEFT + 140 * at + 10, 20, tool),
        ]
    for tick in (0.001, 0.01, 0.1, 1, 10):
        parts += [f'<path d="M{x(tick)} 36V{bottom}" stroke="#ddd"/>', text(x(tick), bottom + 16, tick, "middle")]
    parts += [text(LEFT - 10, 62 + ROW * at, case, "end") for at, case in enumerate(cases)]
    for (case, tool), value in divergences.items():
        parts.append(
            f'<circle cx="{x(value)}" cy="{58 + ROW * cases.index(case)}" r="6" fill="{COLOURS[tool]}" opacity=".85"/>'
        )
    parts.append(text(LEFT + WIDTH / 2, bottom + 36, "KL divergence from the float model (lower is better)", "middle"))
    size = f'width="{LEFT + WIDTH + 30}" height="{bottom + 48}" font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n' + "\n".join(parts) + "\n</svg>\n"
