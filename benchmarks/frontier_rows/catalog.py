"""All rows, by group and by name."""

from frontier_rows import serving, training, variants

GROUPS = {"training": training.ROWS, "variants": variants.ROWS, "serving": serving.ROWS}
ROWS = {row.name: row for rows in GROUPS.values() for row in rows}
