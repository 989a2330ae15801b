"""Finds the row layers whose outputs sequence parallelism divides by tokens."""

from lightning_mp.plan.plan import Plan
from lightning_mp.plan.trace import ByGroupsCall, Call, OpaqueCall, Trace, Use


def between_layers(plan: Plan, trace: Trace) -> frozenset[str]:
    """The names of those whose output leads to a column layer through calls that have a rule.

    Any other output would be gathered at its first use, and so is better summed whole.
    """
    cuts, found = plan.cuts(), set[str]()
    leading: set[int | None] = set()  # the values from which there is such a way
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
