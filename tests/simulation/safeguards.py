"""Ways to spoil the real code, each of which the simulation must catch."""

import inspect
import sys
import textwrap
from contextlib import contextmanager
from unittest.mock import patch

from headway.controller import incarnation
from headway.controller.coordinator import Coordinator
from headway.controller.incarnation import Incarnation
from headway.controller.ledger import Ledger
from headway.runtime.storage.history import History
from tests.simulation.promises import BrokenPromiseError
from tests.simulation.world import World

SAFEGUARDS = {
    "a batch looks ahead to all that falls due": (
        *(incarnation, "compose"),
        *("left_behind > size * (draw.due - version)", "draw.due <= version and draw.stage is not Stage.SCORED"),
    ),
    "admission counts a replica's lag": (incarnation, "free_places", " - batch * (version - replica_version)", ""),
    "a draw is leased again only to weights as new": (Incarnation, "grant_leases", ">= draw.version", ">= 0"),
    "the cursor names the draws in flight": (Incarnation, "next_batch", "self.ledger.unsettled()", "[]"),
    "a step is reported once": (Incarnation, "finish_step", " or version != self.version + 1", ""),
    "admission follows the ratio": (Incarnation, "_admits", "self.ratio", "self.spec.adaptive_async.max_async_ratio"),
    "a failing replica is benched": (Incarnation, "grant_leases", " if not replica.is_benched", ""),
    "an earlier incarnation's payloads are freed": (
        Coordinator,
        "accept",
        "return False\n    if ref.lost",
        "return True\n    if ref.lost",
    ),
    "an idle lease lapses": (Incarnation, "tick", "> self._lease_seconds:", "< 0:"),
    "a lost ref is noticed": (Incarnation, "counting_refs", "not any(lengths)", "False"),
    "an earlier attempt is ignored": (Ledger, "current", " and draw.attempt == attempt.number", ""),
    "an earlier incarnation is ignored": (Coordinator, "accept", "self._incarnation_of(ref)", "self.now"),
    "a late join is refused": (Coordinator, "joining", "_order(request.weights) <= _order(self._joined.weights)", "0"),
    "a commit is create-if-absent": (History, "append", "not self._try_to_append(record)", "self._take(record)"),
}


@contextmanager
def without(safeguard):
    owner, name, old, new = SAFEGUARDS[safeguard]
    function = inspect.unwrap(getattr(owner, name))
    source, made = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1, f"{name} has changed"
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), made)
    with patch.object(owner, name, made[name]):
        yield


def first_catch(safeguard, seeds):
    """The seed, and the promise that was broken."""
    with without(safeguard):
        for seed in seeds:
            try:
                World(seed).run()
            except BrokenPromiseError as broken:
                return seed, str(broken)
    return None
