"""Every card that runs has a target: its name is accepted wherever it is printed, and NVRTC makes code for it."""

import pytest

import nautilus
from nautilus.runtime import gpu, nvrtc
from nautilus.targets import target_named
from nautilus.tuners.records.format import Record, write_record
from nautilus.tuners.records.lookup import key_of

TEXT = "def twice(X: f32[4096]) -> Y: f32[4096] { Y[i] = 2 * X[i] }\n"
SOURCE = 'extern "C" __global__ void fill(float* p) { *p = 1; }'


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("capability", [(8, 8), (9, 0), (10, 0), (10, 3), (11, 0), (12, 1), (15, 0)], ids=str)
def test_a_cards_schedules_and_records_are_read_back(capability, monkeypatch, tmp_path):
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path))
    card = gpu.target_for("Some card", *capability)
    monkeypatch.setattr(gpu, "target_at_hand", lambda device: card)
    assert card.capability == 10 * capability[0] + capability[1]
    kernel = nautilus.parse(TEXT)
    assert kernel.schedule().startswith(f"schedule twice on {card.name} ")
    assert nautilus.parse(TEXT + kernel.schedule(), target=card.name).source() == kernel.source()

    problem = kernel._scheduled(out=None)[0].problem
    tuned = nautilus.parse(TEXT + "schedule twice { Y: split(i, 96) }").schedule()
    write_record(Record(key_of(problem, kernel._variants.written(problem), {}), tuned, "", {}, 1e-6, True))
    assert nautilus.parse(TEXT).schedule() == tuned


def test_a_target_that_is_not_listed_has_the_limits_of_the_one_before_it():
    shared = {name: target_named(name).shared_per_block >> 10 for name in ("sm_103", "sm_110", "sm_121")}
    assert shared == {"sm_103": 227, "sm_110": 227, "sm_121": 99}
    assert target_named("sm_103").instructions == {"fma", "mma", "async"}


def test_a_card_that_is_too_old_is_named():
    with pytest.raises(nautilus.DeviceError, match=r"T4 has compute capability 7\.5, and Nautilus needs 8\.0"):
        gpu.target_for("T4", 7, 5)


def test_a_card_that_nvrtc_does_not_know_gets_ptx():
    assert nvrtc.compile_cuda(SOURCE, target_named("sm_120")).cubin.startswith(b"\x7fELF")
    binary = nvrtc.compile_cuda(SOURCE, target_named("sm_990"))
    assert b".entry fill(" in binary.cubin and binary.cubin.endswith(b"\0")
    assert binary.functions["fill"].registers > 0
    assert ".entry fill(" in nvrtc.ptx(SOURCE, target_named("sm_990"))
