"""`nautilus records`."""

import json
from pathlib import Path

import pytest

SHIPPED = Path(__file__).parents[2] / "benchmarks" / "records"
MATMUL = "matmul.nau --set M=4096,N=4096,K=4096,T=bf16 --target sm_90a"


@pytest.fixture
def record():
    (path,) = (SHIPPED / "gemm_4096").glob("*.json")
    return json.loads(path.read_text())


def save(name, record, key=(), **fields):
    Path(name).write_text(json.dumps(record | fields | {"key": record["key"] | dict(key)}))


def test_records_travel_by_a_bundle_and_then_serve_calls(nautilus, monkeypatch, tmp_path, record):
    assert "no such records" in nautilus("records list").stdout
    assert "no such records" in nautilus("records export all.json", 1).stderr
    merged = nautilus.json(f"records merge '{SHIPPED}'")
    assert (merged["added"], merged["skipped"]) == (len({path.name for path in SHIPPED.rglob("*.json")}), [])
    assert {path.name for path in SHIPPED.rglob("*.json")} == {path.name for path in Path("records").iterdir()}
    nautilus("records export all.json --kernel matmul --measured")
    before = Path("all.json").read_bytes()
    assert nautilus.json("records export all.json --kernel matmul")["added"] == 0
    assert Path("all.json").read_bytes() == before
    assert {found["key"]["kernel"] for found in nautilus.json("records list all.json")["records"]} == {"matmul"}

    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path / "another machine"))
    nautilus("records merge all.json")
    assert "M=4096,K=4096,N=4096" in nautilus("records list --card nvidia").stdout
    assert nautilus.json(f"schedule {MATMUL}")["schedule"] == record["schedule"]


def test_an_estimate_is_listed_with_the_card_that_tune_names(nautilus, record):
    save("estimate.json", record, {"card": "H100"}, measured=False)
    assert nautilus("records list estimate.json").stdout.split()[-6:-4] == ["sm_90a", "H100"]


def test_a_merge_keeps_the_measured_and_then_the_faster_of_each_card_in_any_order(nautilus, record):
    save("slow.json", record, seconds=3)
    save("fast.json", record, seconds=2)
    save("guess.json", record, seconds=1, measured=False)
    save("other.json", record, {"card": "Other"}, seconds=4)
    for name in ("guess", "slow", "other", "fast", "slow"):
        nautilus(f"records merge {name}.json")
    nautilus("records merge fast.json other.json slow.json guess.json --into one.json")
    nautilus("records export two.json")
    assert Path("one.json").read_text() == Path("two.json").read_text()
    assert sorted(found["seconds"] for found in nautilus.json("records list")["records"]) == [2, 4]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"format": 2}, "it has format 2"),
        ({"seconds": float("nan")}, "$.seconds"),
        ({"values": {"a": []}}, "Expected `bool | int | str`, got `array`"),
        ({"sketch": "\ud800"}, "surrogates"),
    ],
)
def test_a_bad_record_is_named_and_the_others_are_merged(nautilus, record, fields, words):
    Path("some.json").write_text(json.dumps({"format": 1, "records": [record | fields, record]}))
    result = nautilus("records merge some.json", 1)
    assert "some.json, record 1: " in result.stderr
    assert words in result.stderr
    assert "1 added" in result.stdout


def test_a_file_that_holds_something_else_is_never_overwritten(nautilus, record):
    save("good.json", record)
    for name, text in {"package.json": '{"name": "mine"}', "cut.json": '{"format": 1, "rec', "notes": "mine"}.items():
        Path(name).write_text(text)
        assert name in nautilus(f"records merge good.json --into {name}", 1).stderr
        assert Path(name).read_text() == text
    assert "there is no file or folder" in nautilus("records merge missing.json", 1).stderr


def test_a_strangers_names_stay_text(nautilus, record):
    save("odd.json", record, {"kernel": "../../\x1b[2J"})
    assert "../../\\x1b[2J" in nautilus("records list odd.json").stdout
    nautilus("records merge odd.json")
    assert [path.name[:10] for path in Path("records").iterdir()] == ["________2J"]


def test_the_record_of_an_update_travels_too(nautilus, monkeypatch, tmp_path):
    call = "updates.nau --kernel append_keys --set S=64,N=48,G=2,D=16"
    tuned = nautilus.json(f"tune {call} --trials 3")["schedule"]
    nautilus("records export all.json")
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path / "another machine"))
    assert nautilus.json("records merge all.json")["added"] == 1
    served = nautilus.json(f"schedule {call}")
    assert (served["origin"], served["schedule"]) == ("tuned", tuned) and "Cache':" in tuned
