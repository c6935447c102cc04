"""Stands in for a diffusion model, at a size that suits a CPU."""

import random
from html import escape

STEPS = 50


def paint(prompt: str) -> str:
    """An SVG picture, which is always the same for the same prompt."""
    from tqdm import trange  # An import inside a function is found too.

    chance = random.Random(prompt)
    hue = chance.randrange(360)
    circles = [
        f'<circle cx="{chance.randrange(256)}" cy="{chance.randrange(256)}" r="{STEPS + 5 - step}" '
        f'fill="hsl({hue + chance.randrange(90)} 70% 55%)" opacity="0.6"/>'
        for step in trange(STEPS)
    ]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 256 256">'
        f"<title>{escape(prompt)}</title>{''.join(circles)}</svg>"
    )
