"""Finds the row layers whose outputs sequence parallelism divides by tokens."""

from lightning_mp.plan.plan import Plan
from lightning_mp.plan.trace import AlignedCall, IndexedCall, JoinedCall, ReshapedCall, Trace, Use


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
                if axis == event.outputs.axis or (choice is None and event.y in leading):
                    leading.add(event.x)
                elif choice is not None and event.y in leading:
                    found.add(choice.layer.name)
            case AlignedCall() | JoinedCall() if any(each.number in leading for each in event.results):
                leading.update(each.number for each in event.operands)
            case IndexedCall() if any(each.number in leading for each in event.results):
                leading.add(event.operand.number)
            case ReshapedCall() if event.result.number in leading:
                leading.add(event.operand.number)
    return frozenset(found)
