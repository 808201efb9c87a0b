"""Takes runs of the suites into benchmarks/results, and writes those into the README and the manual. Needs no GPU.

A RUN is the JSON file of run.py, frontier.py, polybench.py, cliffs.py or models.py. It replaces only its own rows, and
a later run replaces those of an earlier one. With no run, the pages are written again from the results as they are.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))  # the checkout serves where Nautilus is not installed

from publishing.charts import charts  # noqa: E402
from publishing.pages import PAGES, filled  # noqa: E402
from publishing.results import Measurement, PublishError, read_results, write_results  # noqa: E402
from publishing.runs import read_run  # noqa: E402

RESULTS = Path("benchmarks", "results")
CHARTS = Path("docs", "charts")


def _take(path: Path, results: dict[str, dict[str, Measurement]]) -> list[str]:
    """Puts a run's rows into the results, and says what it did. A time alone does not displace a ratio to a peer."""
    suite, found = read_run(path)
    compared = {name for name, x in results[suite].items() if x.peer}
    kept = [name for name, x in found.items() if name in compared and not (x.peer or x.failure)]
    results[suite] |= {name: x for name, x in found.items() if name not in kept}
    notes = [f"{path}: {name} keeps its earlier figures, because this run timed no peer." for name in kept]
    return [f"{path}: took {len(found) - len(kept)} rows of {suite}.", *notes]


def publish(runs: Sequence[Path], root: Path = ROOT) -> None:
    """Updates the results, the pages and the charts under `root`. If a run or a page is refused, nothing is written."""
    results = read_results(root / RESULTS)
    notes = [note for path in runs for note in _take(path, results)]
    for page in PAGES:  # finds a bad mark before any file changes
        filled(page, (root / page).read_text(encoding="utf-8"), results)
    write_results(root / RESULTS, results)
    results = read_results(root / RESULTS)  # as they were rounded, so that the pages follow from the files alone
    texts = {Path(page): filled(page, (root / page).read_text(encoding="utf-8"), results) for page in PAGES}
    for path, text in (texts | {CHARTS / f"{suite}.svg": x for suite, x in charts(results).items()}).items():
        (root / path).write_text(text, encoding="utf-8")
    print(*notes, "The pages and the charts are written.", sep="\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="*", metavar="RUN")
    try:
        publish(parser.parse_args(arguments).runs)
    except PublishError as error:
        sys.exit(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
