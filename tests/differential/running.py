"""Many cases in one set of processes."""

import torch

from tests.differential.generated import generate
from tests.differential.oracle import Result, compare
from tests.differential.zoo import FAMILIES
from tests.support.ranks import run_ranks


def run_generated(seeds, ranks, root):
    """Each case's result and reason by its description: those of the rank that fared worst."""

    def run(_):
        cases = {seed: generate(seed, ranks) for seed in seeds}
        return {name: compare(case, root / str(seed)) for seed, (name, case) in cases.items()}

    found = run_ranks(ranks or 1, run, process_group=bool(ranks), deadline=120 + 3 * len(seeds))
    order = list(Result)
    return {name: max((each[name] for each in found), key=lambda it: order.index(it[0])) for name in found[0]}


def run_zoo(family, names, root):
    """With no `names`, the whole family."""
    cases = FAMILIES[family]()
    with torch.compiler.set_stance("force_eager"):  # some compile their steps, which takes minutes
        return {name: _following_advice(cases[name], root / name) for name in names or cases}


def _following_advice(case, root):
    result, why = compare(case, root)
    if result is not Result.REFUSED or "allow_pickle" not in why:
        return result, why
    result, again = compare(case._replace(options={"allow_pickle": True}), root / "pickled")
    return (Result.PICKLED, why) if result in (Result.EXACT, Result.BETTER) else (result, again)
