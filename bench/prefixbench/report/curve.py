"""Prints a trace's hit rate against capacity."""

import json
from typing import Any

from prefixbench.core.errors import UserError


def print_curve(rows: list[dict[str, Any]], form: str) -> None:
    if form == "json":
        print(json.dumps(rows, indent=2))
    elif form == "csv":
        print(",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows), sep="\n")
    elif form == "table":
        print("Simulated hit rate of an LRU cache\nCapacity (blocks)  By block  By token")
        for row in rows:
            print(f"{row['capacity_blocks']:>17,}  {row['block_hit_rate']:>8.2%}  {row['token_hit_rate']:>8.2%}")
    else:
        raise UserError(f"A trace's curve has no {form} form: use table, json or csv.")
