"""Every card that runs has a target.

Its name is accepted wherever it is printed, NVRTC makes code for it, and
estimates take its rates.
"""

import pickle

import pytest

import nautilus
from nautilus.api import compile_server
from nautilus.runtime import gpu, nvrtc
from nautilus.schedule.schedule import Schedule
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
    assert target_named("sm_103").instructions == {"fma", "mma", "async", "tma"}


@pytest.mark.parametrize(("name", "blocks"), [("sm_80", 32), ("sm_86", 16), ("sm_89", 24), ("sm_121", 24)])
def test_the_hardware_limits_how_many_small_blocks_are_resident(name, blocks):
    assert min(target_named(name).block_limits(threads=32, shared_bytes=0).values()) == blocks


def test_a_card_that_is_too_old_is_named():
    with pytest.raises(nautilus.DeviceError, match=r"T4 has compute capability 7\.5, and Nautilus needs 8\.0"):
        gpu.target_for("T4", 7, 5)


def test_a_card_that_nvrtc_does_not_know_gets_ptx():
    assert nvrtc.compile_cuda(SOURCE, target_named("sm_120")).cubin.startswith(b"\x7fELF")
    binary = nvrtc.compile_cuda(SOURCE, target_named("sm_990"))
    assert b".entry fill(" in binary.cubin and binary.cubin.endswith(b"\0")
    assert binary.functions["fill"].registers > 0
    assert ".entry fill(" in nvrtc.ptx(SOURCE, target_named("sm_990"))


@pytest.fixture
def schedule_cache():
    """Here it stays on."""


@pytest.fixture
def plug_in(monkeypatch):
    """plug_in(name, capability, multiprocessors, MHz, memory's MHz, bits of its bus) mocks the driver's answers."""

    def mock(name, capability, multiprocessors, clock, memory_clock, bus):
        answers = {
            "COMPUTE_CAPABILITY_MAJOR": capability // 10,
            "COMPUTE_CAPABILITY_MINOR": capability % 10,
            "MULTIPROCESSOR_COUNT": multiprocessors,
            "CLOCK_RATE": clock and 1000 * clock,
            "MEMORY_CLOCK_RATE": memory_clock and 1000 * memory_clock,
            "GLOBAL_MEMORY_BUS_WIDTH": bus,
            "L2_CACHE_SIZE": 48 << 20,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 99 << 10,
            "MAX_THREADS_PER_MULTIPROCESSOR": 1536,
        }

        def attribute(code, handle):
            found = answers[code.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]
            return (gpu.driver.CUresult.CUDA_ERROR_INVALID_VALUE, None) if found is None else (0, found)

        monkeypatch.setattr(gpu, "why_no_gpu", lambda: None)
        monkeypatch.setattr(gpu, "current_device", lambda: 0)
        monkeypatch.setattr(gpu, "describe_status", str)
        monkeypatch.setattr(gpu.driver, "cuDriverGetVersion", lambda: (0, 13000))
        monkeypatch.setattr(gpu.driver, "cuDeviceGet", lambda device: (0, device))
        monkeypatch.setattr(gpu.driver, "cuDeviceGetName", lambda size, handle: (0, name.encode() + b"\0"))
        monkeypatch.setattr(gpu.driver, "cuDeviceGetAttribute", attribute)
        gpu._target_of.cache_clear()
        return gpu.target_at_hand()

    yield mock
    gpu._target_of.cache_clear()


@pytest.mark.parametrize(
    ("card", "teraflops", "terabytes"),  # from the datasheets; Hopper reaches 89.5% of its memory's
    [
        (("H100 SXM", 90, 132, 1980, 2619, 5120), 67, 3.0),
        (("H100 PCIe", 90, 114, 1755, 1593, 5120), 51.2, 0.895 * 2.039),
        (("H200", 90, 132, 1980, 3201, 6016), 67, 0.895 * 4.8),
        (("RTX 4090", 89, 128, 2520, 10501, 384), 82.6, 1.008),
        (("L4", 89, 58, 2040, 6251, 192), 30.3, 0.3),
        (("Half an A100, with no clocks", 80, 54, None, 0, 0), 19.5 / 2, 1.555),
    ],
)
def test_rates_are_those_of_the_card_at_hand(plug_in, card, teraflops, terabytes):
    target = plug_in(*card)
    family = target_named(target.name)
    assert (target.fma_rate, target.memory_rate) == pytest.approx((teraflops * 1e12, terabytes * 1e12), rel=0.005)
    assert target.tensor_rate / target.fma_rate == pytest.approx(family.tensor_rate / family.fma_rate)
    assert (target.card, target.l2_bytes) == (card[0], 48 << 20)


def test_cards_of_one_family_share_records_but_not_estimates(plug_in, monkeypatch, tmp_path, empty_cache):
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path))
    text = TEXT.replace("4096", str(1 << 26))

    def variant_on(memory_clock):
        plug_in("Some card", 90, 132, 1980, memory_clock, 5120)
        kernel = nautilus.parse(text)
        bound = kernel._bound(out=None)
        with monkeypatch.context() as no_card:  # as in a process of the compile server, which is sent the call
            no_card.setattr(gpu, "why_no_gpu", lambda: "none")
            was_cached = kernel._variants.has_code_for(bound)
            compile_server._compile(*pickle.loads(pickle.dumps((*sent(kernel._variants), bound))), False)
        assert kernel._variants.has_code_for(bound)
        return kernel._variants.variant(bound), was_cached

    def sent(variants):
        return variants.program, variants.definition.name, variants.options

    (slow, _), (fast, was_cached) = variant_on(1000), variant_on(2000)
    assert not was_cached
    assert slow.estimated_seconds({}) / fast.estimated_seconds({}) == pytest.approx(2, rel=0.05)
    write_record(Record(key_of(slow.problem, Schedule("twice"), {}), slow.text, "", {}, 1e-6, True))
    assert variant_on(3000)[0].choice.origin == "tuned"
