"""Trains the `boosted` cost model on the measured spaces, and reports how it ranks families left out. Needs no GPU."""

import argparse
import statistics
import sys
from dataclasses import astuple, replace
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # the checkout serves where Nautilus is not installed

from measured_spaces.files import read_recordings  # noqa: E402
from measured_spaces.train import improves_calls, left_out, quality, train  # noqa: E402

from nautilus.errors import NautilusError  # noqa: E402
from nautilus.runtime.files import write_atomically  # noqa: E402
from nautilus.tuners.cost.forest import PRETRAINED  # noqa: E402


def line(name: str, family: str, roofline: tuple[float, ...], model: tuple[float, ...]) -> str:
    cells = (
        f"{a:{form}} → {b:{form}}" for a, b, form in zip(roofline, model, (".2f", ".1%", ".1%", ".1%"), strict=True)
    )
    return f"| {name} | {family} | {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spaces", type=Path, default=HERE / "spaces", metavar="FOLDER")
    parser.add_argument("--write", action="store_true", help="save the trees that were trained on all the spaces")
    parser.add_argument("--out", type=Path, default=PRETRAINED, metavar="FOLDER", help="by default, the package's")
    options = parser.parse_args()
    try:
        recordings = read_recordings(options.spaces)
        forest, priors = train(recordings), left_out(recordings)
    except NautilusError as error:
        sys.exit(str(error))
    qualities = [(quality(r, None), quality(r, priors[r.family])) for r in recordings]
    pairs, guides_calls = [(astuple(a), astuple(b)) for a, b in qualities], improves_calls(qualities)
    print("The roofline → the model that saw none of the family. Picks are by their distance from the best.\n")
    print("| Workload | Family | Rank correlation | First pick | Best of the first 8 | Untuned |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for recording, pair in zip(recordings, pairs, strict=True):
        print(line(recording.workload, recording.family, *pair))
    means = (tuple(map(statistics.fmean, zip(*side, strict=True))) for side in zip(*pairs, strict=True))
    print(line("Mean", "", *means))
    print(f"\nUntuned calls {'follow' if guides_calls else 'do not follow'} such a model.")
    if options.write and forest:
        first, forest = recordings[0], replace(forest, guides_calls=guides_calls)
        about = {"card": first.card.name, "measurements": {r.workload: len(r.times) for r in recordings}}
        write_atomically(path := options.out / f"{first.target}.json", forest.text(about).encode())
        print(f"\nwrote {path}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
