"""Finds the row layers whose outputs sequence parallelism shards by tokens."""

from lightning_mp.plan.plan import Plan
from lightning_mp.plan.trace import ByGroupsCall, Call, OpaqueCall, Trace, Use


def between_layers(plan: Plan, trace: Trace) -> frozenset[str]:
    """Returns the names of the row layers whose output reaches a column layer through calls that have a rule.

    Any other output would be all-gathered at its first use, so an all-reduce serves it better than a reduce-scatter.
    """
    cuts, found = plan.cuts(), set[str]()
    leading: set[int | None] = set()  # The numbers of the values that reach a column layer.
    for event in reversed(trace.events):
        match event:
            case Use():
                axis, _, choice = cuts.get(event.weight, (None, None, None))
                if axis == event.outputs.axis or (choice is None and event.y.number in leading):
                    leading.add(event.x.number)
                elif choice is not None and event.y.number in leading:
                    found.add(choice.layer.name)
            case OpaqueCall() | ByGroupsCall():
                pass
            case Call() if any(each.number in leading for each in event.results):
                leading.update(each.number for each in event.operands)
    return frozenset(found)
