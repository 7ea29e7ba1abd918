"""Draws the README's chart from the speed page's tables: python bench/chart.py > docs/reference/speed.svg"""

from pathlib import Path

BARS = {
    ("f8sub", "PerRow"): "#0b5fa5",
    ("torchao", "PerRow"): "#9cc3e6",
    ("f8sub", "blocks"): "#b4500a",
    ("torchao", "blocks"): "#f0bf98",
}
LEFT, BASELINE, UNIT, BAR, GROUP = 20, 290, 100, 27, 126  # In pixels. UNIT is the height of bf16.


def table_of(granularity, page):
    """The leading number of each cell, by row. The header's row is called "tokens"."""
    lines = page[page.index(f"| {granularity}, tokens |") :].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {"tokens": header[1:]} | {name: [float(cell.split()[0]) for cell in cells if cell] for name, *cells in rows}


def text(x, y, words, size=13, anchor="start"):
    return f'<text x="{x}" y="{y:.0f}" font-size="{size}" text-anchor="{anchor}">{words}</text>'


def box(x, y, width, height, colour):
    return f'<rect x="{x}" y="{y:.0f}" width="{width}" height="{height:.0f}" fill="{colour}"/>'


def main():
    page = (Path(__file__).parents[1] / "docs/reference/speed.md").read_text(encoding="utf-8")
    token_counts = table_of("PerRow", page)["tokens"]
    width, height = 2 * LEFT + GROUP * len(token_counts) + 20, BASELINE + 35
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif">')
    print(box(0, 0, width, height, "white"))
    print(text(LEFT, 26, "Speed-up over bf16: the linears of a Llama-3.1-8B block on an H100, cast included", 15))
    print(box(LEFT, BASELINE - UNIT, width - 2 * LEFT, 1, "gray"))
    print(text(width - LEFT, BASELINE - UNIT - 5, "bf16", anchor="end"))
    for place, ((contender, granularity), colour) in enumerate(BARS.items()):
        print(box(LEFT + 150 * place, 42, 12, 12, colour))
        print(text(LEFT + 150 * place + 17, 53, f"{contender}, {granularity}"))
        times = table_of(granularity, page)
        for group, (time, dense) in enumerate(zip(times[contender], times["bf16"], strict=True)):
            x, length = LEFT + GROUP * group + BAR * place, round(UNIT * dense / time)
            print(box(x, BASELINE - length, BAR - 2, length, colour))
            print(text(x + BAR // 2 - 1, BASELINE - length - 4, f"{dense / time:.1f}", 11, "middle"))
    for group, tokens in enumerate(token_counts):
        print(
            text(LEFT + GROUP * group + 2 * BAR, BASELINE + 20, f"{tokens} token{'s' * (tokens != '1')}", 13, "middle")
        )
    print("</svg>")


if __name__ == "__main__":
    main()
