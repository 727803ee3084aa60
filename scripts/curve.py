"""Draws a learning curve as SVG, from the journal that `benchmarks.signals --folder` keeps.

python -m scripts.curve FOLDER/CASE/journal.json "A title" > docs/curve.svg
"""

import json
import sys
from html import escape
from pathlib import Path

_WIDTH, _HEIGHT = 560, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 520, 76, 324
_INK, _GRID, _TRAFFIC, _TEST = "#5c6662", "#dcdfdd", "#0b6e5e", "#845400"


def curve(journal: Path, title: str) -> str:
    stages = json.loads(journal.read_text())["stages"]
    rounds = {int(name.split()[1]): stage["accuracy"] for name, stage in stages.items() if name.startswith("to ")}
    total = max(rounds)

    def place(interactions: float, share: float) -> tuple[int, int]:
        return round(_LEFT + interactions / total * (_RIGHT - _LEFT)), round(_BOTTOM - share * (_BOTTOM - _TOP))

    parts = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="10" fill="#fff"/>',
        _text(20, 30, title, "start", "#1a1f1d", 15),
    ]
    parts += [
        _text(20, 54, "— live traffic, at temperature 1", "start", _TRAFFIC),
        _text(260, 54, "● test tickets, greedy", "start", _TEST),
    ]
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = place(share * total, share)
        parts += [f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="{_GRID}"/>', _text(_LEFT - 8, y + 4, f"{share:.0%}", "end")]
        parts += [_text(x, _BOTTOM + 18, f"{share * total:,.0f}")]
    parts += [_text((_LEFT + _RIGHT) // 2, _BOTTOM + 40, "interactions")]
    # The last round may be too small to mean much.
    points = " ".join(
        "{},{}".format(*place(count, share)) for count, share in rounds.items() if count % min(rounds) == 0
    )
    parts += [f'<polyline points="{points}" fill="none" stroke="{_TRAFFIC}" stroke-width="2" stroke-linejoin="round"/>']
    for name, count in (("base", 0), ("live", total)):
        if name in stages:
            x, y = place(count, share := stages[name]["accuracy"])
            parts += [
                f'<circle cx="{x}" cy="{y}" r="5" fill="{_TEST}"/>',
                _text(x + 4, y - 10, f"{share:.0%}", "start", _TEST),
            ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif">'
    return "\n".join([head, *parts, "</svg>"])


def _text(x: int, y: int, words: str, anchor: str = "middle", colour: str = _INK, size: int = 13) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}" font-size="{size}">{escape(words)}</text>'


if __name__ == "__main__":
    print(curve(Path(sys.argv[1]), sys.argv[2]))
