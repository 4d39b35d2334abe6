"""Which exact search to run."""

from torch import Tensor

from gpuret.distances.base import VectorDistance
from gpuret.distances.euclidean import Euclidean
from gpuret.search import neighbours
from gpuret.search.exact import BlockPlan, EuclideanGroupPlan, EuclideanPlan, GroupPlan
from gpuret.search.plan import Plan
from gpuret.search.scoring import Scorer
from gpuret.search.small_groups import SmallGroupPlan


def exact_plan(scorer: Scorer, k: int | None, radius: float | None, own: Tensor | None) -> Plan:
    """The exact search that suits the distance and the device. The arguments are those of `Plan`."""
    on_gpu, arguments = not neighbours.waiting_is_free(scorer.resources.device), (scorer, k, radius, own)
    if isinstance(scorer.distance, Euclidean):
        if on_gpu:
            return EuclideanGroupPlan(*arguments)
        by_groups = SmallGroupPlan(*arguments)
        return by_groups if by_groups.pays() else EuclideanPlan(*arguments)
    if isinstance(scorer.distance, VectorDistance) and on_gpu and k is not None:
        return GroupPlan(*arguments)
    return BlockPlan(*arguments)


def as_named(plan: Plan, name: str) -> Plan:
    """The plan of that name, which another rank has chosen, if the two differ only in what is quicker on their CPUs."""
    kinds = {kind.name: kind for kind in (EuclideanPlan, SmallGroupPlan)}
    if plan.name not in kinds or name not in kinds:
        return plan
    return kinds[name](plan.scorer, plan.k, plan.radius, plan.own, plan.attempt, plan.thinning, plan.starts)
