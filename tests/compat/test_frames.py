"""No depth of the stack makes each call map memory."""

import resource

from lightning_mp._compat.frames import with_room


def nested_calls(count):
    return count and nested_calls(count - 1)


def page_faults_of_calls(depth):
    if depth:
        return page_faults_of_calls(depth - 1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(1000):
        nested_calls(3)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def test_calls_cost_no_page_faults_at_any_depth():
    assert max(with_room(page_faults_of_calls, depth) for depth in range(600)) < 500
