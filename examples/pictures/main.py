"""Draws a picture for each prompt in a file, and zips them."""

import argparse
import zipfile
from pathlib import Path

from painter import paint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", type=Path, required=True, help="one prompt on each line")
    lines = parser.parse_args().input.read_text(encoding="utf-8-sig").splitlines()
    prompts = [line for line in lines if line.strip()]
    with zipfile.ZipFile("output_images.zip", "w") as archive:
        for number, prompt in enumerate(prompts, 1):
            print(f"Рисую {number} из {len(prompts)}: {prompt}")
            archive.writestr(f"{number}.svg", paint(prompt))
    print("Готово")


if __name__ == "__main__":
    main()
