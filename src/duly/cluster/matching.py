"""Solves the assignment problem, by shortest augmenting paths."""

import math
from collections.abc import Sequence


def cheapest(costs: Sequence[Sequence[int]]) -> list[int]:
    """Return a different column for each row, at the least total cost. Columns must suffice."""
    width = len(costs[0])
    prices = [0.0] * width  # they rise until every row is content with its column
    rows: dict[int, int] = {}  # by column
    columns: dict[int, int] = {}  # by row
    for newcomer in range(len(costs)):
        distances = dict.fromkeys(range(width), math.inf)
        reached_from: dict[int, int] = {}
        passed: dict[int, float] = {}
        row, start = newcomer, 0.0
        while True:
            offers = costs[row]
            for column, distance in distances.items():
                if (through := start + offers[column] + prices[column]) < distance:
                    distances[column], reached_from[column] = through, row
            least = min(distances.values())
            nearest = [column for column, distance in distances.items() if distance == least]
            column = next((column for column in nearest if column not in rows), nearest[0])
            if column not in rows:
                break
            passed[column] = distances.pop(column)
            row = rows[column]
            start = least - costs[row][column] - prices[column]
        for taken, distance in passed.items():
            prices[taken] += least - distance
        while column >= 0:  # each row on the path moves up, and frees its column for the next
            row = rows[column] = reached_from[column]
            columns[row], column = column, columns.get(row, -1)
    return [columns[row] for row in range(len(costs))]
