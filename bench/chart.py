"""Draws the README's chart from the speed page's tables: python bench/chart.py > docs/reference/speed.svg"""

from pathlib import Path

MODELS = {"8B": "Llama-3.1-8B's shape", "Experts": "12 layers of Qwen3-30B-A3B's shape"}
BARS = {
    "f8sub": ("f8sub, after quantize_ and fuse_", "#0b5fa5"),
    "vLLM": ("stock vLLM, float8", "#9cc3e6"),
    "bf16": ("bf16, compiled with a static cache", "#bbbbbb"),
}
WIDTH, LEFT, LONGEST, BAR, GROUP = 720, 250, 400, 24, 116  # In pixels.


def token_ms(model, page):
    """The time of a token at batch 1, by contender."""
    header, _, first = page[page.index(f"| {model}, ms |") :].splitlines()[:3]
    cells = ([cell.strip() for cell in line.split("|")] for line in (header, first))
    return {name: float(cell) for name, cell in zip(*cells, strict=True) if name in BARS}


def text(x, y, words, size=13, anchor="start"):
    return f'<text x="{x}" y="{y}" font-size="{size}" text-anchor="{anchor}">{words}</text>'


def box(x, y, width, height, colour):
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def main():
    page = (Path(__file__).parents[1] / "docs/reference/speed.md").read_text(encoding="utf-8")
    height = 44 + GROUP * len(MODELS)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif">')
    print(box(0, 0, WIDTH, height, "white"))
    print(text(20, 26, "Tokens a second from generate at batch 1, on an H100", 16))
    for group, (model, title) in enumerate(MODELS.items()):
        times, top = token_ms(model, page), 60 + GROUP * group
        print(text(20, top, title, 14))
        for place, (contender, (label, colour)) in enumerate(BARS.items()):
            y, length = top + 10 + BAR * place, round(LONGEST * min(times.values()) / times[contender])
            print(text(LEFT - 8, y + 15, label, anchor="end"))
            print(box(LEFT, y, length, BAR - 4, colour))
            print(text(LEFT + length + 6, y + 15, f"{1000 / times[contender]:.0f}"))
    print("</svg>")


if __name__ == "__main__":
    main()
