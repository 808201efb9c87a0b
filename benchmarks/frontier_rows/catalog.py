"""All rows, by group and by name."""

from frontier_rows import ranks, serving, training, variants

GROUPS = {"training": training.ROWS, "variants": variants.ROWS, "serving": serving.ROWS, "ranks": ranks.ROWS}
ROWS = {row.name: row for rows in GROUPS.values() for row in rows}
