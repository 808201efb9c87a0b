"""`tune --report` and `explain --profile`."""

import sys
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import pytest
from tuners.cards import TEXT, EmulatedCard

from nautilus.api.options import Options
from nautilus.cli import profile

# It prints a row for each metric, as `ncu --csv` does, between that tool's other lines.
NCU = """#!{python}
import subprocess, sys
arguments = sys.argv[1:]
at = arguments.index("--metrics")
assert arguments[:at] == ["--csv", "--print-units", "base", "--clock-control", "none"]
if {complaint!r}:
    print({complaint!r})
    sys.exit(1)
print("==PROF== Connected to process 7 (python)", flush=True)
subprocess.run(arguments[at + 2 :], check={runs}) if {runs} else None
print("==PROF== Disconnected from process 7")
values = {{"gpu__time_duration.sum": "2,048", "dram__bytes.sum": "16,000", "lts__t_sector_hit_rate.pct": "12.50"}}
heads = "ID,Process ID,Process Name,Host Name,Kernel Name,Context,Stream,Block Size,Grid Size,Device,CC,Section Name"
print('"' + '","'.join([*heads.split(","), "Metric Name", "Metric Unit", "Metric Value"]) + '"')
for metric in arguments[at + 1].split(","):
    launch = "0", "7", "python", "localhost", {kernel!r}, "1", "7", "(32, 1, 1)", "(32, 1, 1)", "0", "9.0"
    print('"' + '","'.join([*launch, "Command line profiler metrics", metric, "", values.get(metric, "n/a")]) + '"')
"""
EXPLAIN = "explain double.nau --set N=1000 --profile"


@pytest.fixture
def ncu(nautilus, tmp_path, monkeypatch):
    Path("double.nau").write_text(TEXT.replace("?{CHOICES}", "32"))
    monkeypatch.setattr(Options, "gpu_to_tune", lambda self, place: 0)
    monkeypatch.setattr(profile, "partial", lambda *_: partial(EmulatedCard, {}))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def install(complaint="", kernel="nau_double_Y", runs=False):
        Path("ncu").write_text(NCU.format(python=sys.executable, complaint=complaint, kernel=kernel, runs=runs))
        Path("ncu").chmod(0o755)

    return install


def test_counters_stand_beside_the_predictions(nautilus, ncu):
    ncu(runs=True)
    (kernel,) = nautilus.json(EXPLAIN)["profile"]
    counters = {counter["feature"]: (counter["predicted"], counter["measured"]) for counter in kernel["counters"]}
    assert counters["memory_bytes"] == (8000, 16000)
    assert [counters[name][1] for name in ("seconds", "l2_hit_rate", "occupancy")] == [
        pytest.approx(2048e-9),
        0.125,
        None,
    ]
    ncu()
    text = " ".join(nautilus(EXPLAIN).stdout.split())
    assert "memory_bytes 8,000 16,000 0.50" in text
    assert "Nothing was run" not in text


def test_what_keeps_ncu_from_working_is_explained(nautilus, ncu, monkeypatch):
    ncu(complaint="==ERROR== ERR_NVGPUCTRPERM - The user does not have permission")
    assert "the driver keeps the counters for root" in nautilus(EXPLAIN, 1).stderr
    ncu(kernel="another")
    assert "no counters for the kernel nau_double_Y" in nautilus(EXPLAIN, 1).stderr
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert "needs ncu" in nautilus(EXPLAIN, 1).stderr
    monkeypatch.setattr(Options, "gpu_to_tune", lambda self, place: None)
    assert "needs a GPU" in nautilus(EXPLAIN, 1).stderr


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_page_on_which_all_text_stays_text(nautilus, monkeypatch):
    hostile = "<script>alert(1)</script>"
    target_for = Options.target_for
    monkeypatch.setattr(Options, "target_for", lambda *both: replace(target_for(*both), card=hostile))
    monkeypatch.setattr("nautilus.runtime.emulator.available", lambda: False)
    Path("double.nau").write_text(TEXT.replace("CHOICES", "32, 64, 2048").replace("Y", "权重"), encoding="utf-8")
    options = "double.nau --set N=100000 --device cpu"
    facts = nautilus.json(f"tune {options} --tuner tpe --cost-model roofline --trials 3 --report 'new folder/a.html'")
    page = Page(Path(facts["report"]).read_text(encoding="utf-8"))
    for text in (
        hostile,
        facts["schedule"],
        nautilus(f"emit {options}").stdout.strip(),
        "Nothing was measured",
        "infeasible",
    ):
        assert text in page.text
    assert {"svg", "circle"} <= page.tags
    assert page.tags.isdisjoint({"script", "link", "img"})
    assert page.attributes.isdisjoint({"src", "href"})


def test_a_report_that_cannot_be_written_is_refused_before_the_search(nautilus):
    Path("folder.html").mkdir()
    for path, words in {
        "matmul.nau": "ends in .html",
        "folder.html": "cannot write",
        "matmul.nau/a.html": "cannot",
    }.items():
        assert words in nautilus(f"tune matmul.nau --set M=8,N=8,K=8,T=f32 --report {path}", 1).stderr
    assert not Path("records").exists()


def test_explain_writes_a_page(nautilus):
    Path("double.nau").write_text(TEXT.replace("?{CHOICES}", "32"))
    facts = nautilus.json("explain double.nau --set N=10000000 --target sm_80 --report a.html")
    page = Page(Path(facts["report"]).read_text(encoding="utf-8"))
    assert facts["floor_bytes"] == 8e7
    assert all(text in page.text for text in ("to move 80 MB once", facts["losses"][0]["cause"], "kernel Y:"))
    assert page.tags.isdisjoint({"script", "link", "img"})
    assert "ends in .html" in nautilus("explain double.nau --set N=8 --report double.nau", 1).stderr
