"""Drive the controller through seeded schedules of faults, and then again without each of its safeguards."""

import argparse
import logging
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.safeguards import SAFEGUARDS, first_catch
from tests.simulation.world import World


def counts_of(seed):
    logging.disable()
    try:
        return World(seed).run().counts
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.schedules)
    with ProcessPoolExecutor() as pool:
        total = sum(pool.map(counts_of, seeds, chunksize=50), Counter())
    print(f"Every promise held in {len(seeds):,} schedules:")
    for name, count in total.most_common():
        print(f"{count:>14,}  {name}")
    logging.disable()
    catches = {safeguard: first_catch(safeguard, seeds) for safeguard in SAFEGUARDS}
    for safeguard, catch in catches.items():
        print(f"Without '{safeguard}':", "seed {} breaks '{}'".format(*catch) if catch else "NOT CAUGHT")
    sys.exit(None in catches.values())
