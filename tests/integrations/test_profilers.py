import pytest
import torch
from lab import Lab, Task, mlp
from lightning.pytorch.profilers import PyTorchProfiler, SimpleProfiler

SPANS = {f"[lightning_mp]{name}" for name in ("all_reduce", "waiting", "handover of the batch", "comparing the ranks")}


@pytest.mark.parametrize("shared_memory", [True, False])
def test_collectives_waiting_and_the_handover_show_by_name(shared_memory):
    def scenario(lab):
        simple, lightnings = SimpleProfiler(), PyTorchProfiler(schedule=None, export_to_chrome=False)
        for profiler in (simple, lightnings):
            lab.trainer(profiler=profiler).fit(Task(mlp()), lab.loader())
        with torch.profiler.profile() as torch_states:
            lab.trainer().fit(Task(mlp()), lab.loader())
        events = (lightnings.function_events, torch_states.events())
        return [set(simple.recorded_durations), *({event.name for event in each} for each in events)]

    for first, second in zip(*Lab(2, shared_memory=shared_memory).run(scenario)):
        assert first | second >= SPANS  # only the rank that is ahead waits
