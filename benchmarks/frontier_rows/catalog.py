"""All rows, by group and by name."""

from frontier_rows import applied_recurrences, ranks, recurrences, serving, training, variants

GROUPS = {
    "training": training.ROWS,
    "variants": variants.ROWS,
    "serving": serving.ROWS,
    "ranks": ranks.ROWS,
    "recurrences": recurrences.ROWS,
    "applied": applied_recurrences.ROWS,
}
ROWS = {row.name: row for rows in GROUPS.values() for row in rows}
