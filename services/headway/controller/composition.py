"""Which groups make the next batch."""

from collections.abc import Iterable

from headway.controller.ledger import Draw, Stage


def compose(draws: Iterable[Draw], size: int, version: int) -> list[Draw] | None:
    """The batch for the step that starts from `version`, or None if it has to wait.

    It takes the ready groups that are due first, and leaves only if all the others, ready or not, can still be trained
    on in time. Waiting only for those due now is not enough: more than a batch of them may fall due together later.
    """
    batch: list[Draw] = []
    left_behind = 0
    for draw in sorted(draws, key=lambda draw: (draw.due, draw.number)):
        if draw.stage is Stage.SCORED and len(batch) < size:
            batch.append(draw)
            continue
        left_behind += 1
        if left_behind > size * (draw.due - version):
            return None
    return batch if len(batch) == size else None
