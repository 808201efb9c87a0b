"""The figures that the README and the top of docs/performance.md give for each suite as a whole."""

import statistics
from collections.abc import Iterator

import rows
from model_rows import GROUPS as MODEL_GROUPS

from publishing.results import DRAWN, PUBLISHED, Measurement, Results
from publishing.tables import CLIFF, Cells, cards_of, format_ratio, loses, markdown, ratios_of, row_table

#: The rows of the frontier that the README shows. The last two are among its worst.
_HIGHLIGHTS = {
    "train_window_softcap": "Attention with a window and capped scores, forward and backward",
    "train_alibi_prefix_d256": "Attention with ALiBi and a prefix, forward and backward",
    "paged_attention": "Attention over a paged cache",
    "latent_attention": "Latent attention (MLA), decoding",
    "experts_prefill": "A mixture of experts",
    "append_keys": "Rotary embedding, written into a cache",
    "gated_scan": "A gated scan",
    "decayed_attention": "Linear attention with decay, from its recurrence",
    "heat": "200 time steps of the heat equation",
    "neighbours": "Nearest neighbours, with no matrix of distances",
    "delta_rule": "The gated delta rule",
    "train_linear_cross_entropy": "A last layer and its loss, with no matrix of logits, forward and backward",
}


def highlights(results: Results, _: str) -> Iterator[str]:
    """The README's table of kernels."""

    def cells(name: str, x: Measurement) -> Cells:
        ratios = {"Untuned": format_ratio(x.ratio), "Tuned": format_ratio(x.tuned_ratio)}
        return {"Kernel": _HIGHLIGHTS[name], "Best peer": x.peer} | ratios

    found = results["frontier"]
    compared = [name for name in _HIGHLIGHTS if name in found and (found[name].peer or found[name].failure)]
    return row_table(compared, found, cells)


def summary(results: Results, _: str) -> Iterator[str]:
    """A line for each suite, with how many of its rows win and lose. Only rows that have a peer count."""
    models = {group: list(names) for group, names in MODEL_GROUPS.items()}
    lines = {
        "Kernels that people write by hand, untuned": ("frontier", PUBLISHED["frontier"], False),
        "Kernels that libraries have, untuned": ("libraries", rows.SUITE, False),
        "The same, tuned": ("libraries", rows.SUITE, True),
        "Unseen PyTorch programs, untuned": ("cliffs", DRAWN, False),
        "Models in inference, untuned": ("models", models["inference"] + models["decoding"] + models["timm"], False),
        "Models in training, untuned": ("models", models["training"], False),
    }
    table, counted = list[Cells](), list[Measurement]()
    for title, (suite, names, is_tuned) in lines.items():
        found = [results[suite][name] for name in names if name in results[suite]]
        if ratios := [ratio for x in found if (ratio := x.tuned_ratio if is_tuned else x.ratio)]:
            slower = sum(ratio < 1 if suite == "cliffs" else loses(ratio) for ratio in ratios)
            untimed = len(names) - sum(not x.failure for x in found)
            counted += found
            table.append(
                {
                    "Suite": title,
                    "Rows": str(len(ratios)),
                    "Geometric mean": format_ratio(statistics.geometric_mean(ratios)),
                    "Median": format_ratio(statistics.median(ratios)),
                    "Rows that lose": f"{slower} ({slower / len(ratios):.0%})",
                    "Worst": format_ratio(min(ratios)),
                    "Failed or not measured": str(untimed or ""),
                }
            )
    yield from (*markdown(table), "", f"Measured on {cards_of(counted)}.") if table else ["Not measured."]


def unseen(results: Results, _: str) -> Iterator[str]:
    """Says how many of the drawn programs win and lose."""
    ratios = list(ratios_of(DRAWN, results["cliffs"]).values())
    if not ratios:
        yield "The random PyTorch programs are not measured."
        return
    slower, cliffs = (sum(ratio < limit for ratio in ratios) for limit in (1, CLIFF))
    yield f"Of {len(ratios)} random PyTorch programs that it had not seen, Nautilus runs {len(ratios) - slower} faster"
    yield f"and **{slower} slower** than the better of eager PyTorch and Inductor."
    yield f"The ratio is under {CLIFF} for {cliffs} of them, and the worst takes {1 / min(ratios):.1f} times as long."
