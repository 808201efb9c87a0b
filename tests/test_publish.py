"""The published figures follow from the stored results, a run changes only its own rows, and the pages' code runs."""

import importlib
import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

torch = pytest.importorskip("torch")

import suites  # noqa: E402
from publish import CHARTS, RESULTS, publish  # noqa: E402
from publishing.pages import PAGES  # noqa: E402
from publishing.results import DRAWN, PUBLISHED, PublishError, read_results  # noqa: E402

import nautilus  # noqa: E402
from nautilus.cli.main import app  # noqa: E402

ROOT = Path(__file__).parents[1]
TEXTS = {page: (ROOT / page).read_text(encoding="utf-8") for page in (*PAGES, "benchmarks/README.md")}

TIMES = {"seconds": 2e-6, "untuned_seconds": 4e-6, "peer_seconds": 1e-6, "limit_seconds": 1e-6, "tuning_seconds": 3}
GEMM = TIMES | {"ratio": 0.5, "peer": "cuBLAS", "peers": {"cuBLAS": 1e-6}}
LIBRARIES = {"card": "A<B", "untuned": False, "rows": {"gemm_4096": GEMM}}
HEAT = {"seconds": {"Nautilus": 1e-3, "Slow": 9e-3, "Fast": 3e-3}, "untuned seconds": 2e-3, "skipped": {"Gone": ""}}
HEAT |= {"peak bytes": {"Nautilus": 1, "Slow": 2, "Fast": 3}}
FRONTIER = {"card": "A<B", "tuned": True, "tiny": False, "rows": {"heat": HEAT}}
RIVALS = {"nautilus": 2e-3, "eager": 8e-3, "inductor": 5e-3, "inductor with enable_gqa": 3e-3}
MODELS = {"format": 2, "card": "A<B", "graphs": True, "tuned": False, "tiny": False}
MODELS |= {"rows": {"llama_token": dict.fromkeys(("seconds", "peak bytes", "errors"), RIVALS)}}


def race(*ratios):
    times = ({"seconds": {"nautilus": 1, "eager": 99, "inductor": ratio}} for ratio in ratios)
    return {"command": "race", "on": "A<B", "programs": dict(zip(DRAWN, times, strict=False))}


@pytest.fixture
def root(tmp_path):
    for folder in (RESULTS, CHARTS):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


def files(root):
    paths = [*(root / RESULTS).iterdir(), *(root / CHARTS).iterdir(), *(root / page for page in PAGES)]
    return {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def published(root, *runs):
    paths = [root / f"{at}.json" for at in range(len(runs))]
    for path, run in zip(paths, runs, strict=True):
        path.write_text(json.dumps(run))
    publish(paths, root)
    return files(root)


def test_the_pages_and_charts_are_those_of_the_stored_results(root):
    assert published(root) == files(ROOT), "run python benchmarks/publish.py"


def test_a_run_replaces_its_own_rows_and_keeps_the_prose(root):
    before, after = read_results(root / RESULTS), published(root, LIBRARIES, FRONTIER, MODELS)
    changed = {
        x for suite, rows in read_results(root / RESULTS).items() for x in rows if rows[x] != before[suite].get(x)
    }
    assert changed == {"gemm_4096", "heat", "llama_token"}
    page = after["docs/performance.md"]
    assert "| 4.0 | 2.0 | cuBLAS | **0.25** | **0.50** | 0.97 (missed) | 50% | 3 | A<B |" in page
    assert "| 2,000 | 1,000 | Fast | 1.50 | 3.00 | 4.5 (missed) | A<B |" in page
    assert "| 2.00 | 8.00 | Inductor with enable_gqa | 1.50 |" in page
    assert "Gone could not be run as a peer of `heat`." in page
    assert "| Fast | 1.50 | 3.00 |" in after["README.md"] and "| Fast | 1.50 | 3.00 |" in after["docs/gallery.md"]
    assert {"gemm_4096", "0.25"} <= {*ElementTree.fromstring(after["docs/charts/libraries.svg"]).itertext()}
    for name in PAGES:
        old, new = (re.sub(r"-->\n.*?<!-- end -->", "", text, flags=re.DOTALL) for text in (TEXTS[name], after[name]))
        assert old == new


def test_the_readme_counts_the_programs_that_lose(root):
    for path in (root / RESULTS).iterdir():
        path.write_text("{}")
    run = race(0.25, 0.999, 2, 32)
    run["programs"] |= {DRAWN[4]: {"wrong": "off by 1"}, DRAWN[5]: {"errors": {}}, "conv-1-f32": {"failure": "no"}}
    after = published(root, run)
    assert "| 4 | 2.00 | 1.50 | 2 (50%) | **0.25** | 196 |" in after["README.md"]
    assert "**2 slower**" in after["README.md"] and "for 1 of them, and the worst takes 4.0 times" in after["README.md"]
    assert f"`{DRAWN[4]}` has no time: its result was wrong." in after["docs/performance.md"]
    assert list(read_results(root / RESULTS)["cliffs"]) == DRAWN[:5]


def test_a_wrong_result_takes_the_place_of_a_rows_figures(root):
    readme = published(root, FRONTIER, FRONTIER | {"rows": {"heat": HEAT | {"wrong": "off by 1"}}})["README.md"]
    assert "`heat` has no time: its result was wrong." in readme and "Fast" not in readme


def test_a_time_with_no_peer_does_not_hide_a_ratio(root, capsys):
    alone = FRONTIER | {"rows": {"heat": HEAT | {"seconds": {"Nautilus": 1e-6}}}}
    assert published(root, alone) == files(ROOT)
    assert "heat keeps its earlier figures, because this run timed no peer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (FRONTIER | {"tiny": True}, "tiny sizes"),
        (LIBRARIES | {"untuned": True}, "--untuned"),
        (LIBRARIES | {"rows": {"softmax_4k": GEMM}}, "softmax_4k was not timed beside all its peers"),
        (LIBRARIES | {"rows": {"gemm_4096": {"ratio": 1}}}, "lacks the field 'peers'"),
        (MODELS | {"format": 1}, "fast attention"),
        (MODELS | {"graphs": False}, "--no-graphs"),
        (race(1) | {"command": "check"}, "estimates"),
        ({"card": "A", "scale": "medium", "dtype": "float64", "kernels": {"lu": {}}}, "large scale"),
        ([], "no suite"),
    ],
)
def test_a_run_that_the_pages_would_misdescribe_changes_nothing(root, run, message):
    with pytest.raises(PublishError, match=f"cannot publish .*1.json: .*{message}"):
        published(root, FRONTIER, run)
    assert files(root) == files(ROOT)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("<!-- sumary -->\n<!-- end -->", "there is no kind of block 'sumary'"),
        ("<!-- summary -->\nProse.\n<!-- unseen -->\n<!-- end -->", "the block has no `<!-- end -->`"),
        ("<!-- speeds heat haet -->\n<!-- end -->", "there is no row 'haet'"),
        ("<!-- models serving -->\n<!-- end -->", "there is no group 'serving'"),
        ("<!-- formula rows.nau soft -->\n<!-- end -->", "examples/rows.nau has no def 'soft'"),
    ],
)
def test_a_bad_mark_is_located(root, block, message):
    (root / "docs/gallery.md").write_text(f"# Gallery\n{block}\n")
    before = files(root)
    with pytest.raises(PublishError, match=f"docs/gallery.md:2: {message}"):
        published(root, FRONTIER)
    assert files(root) == before


#: Stands in for polybench.py. It gets through 20 kernels, of which the first fails.
SCRIPT = """
import json, pathlib, sys
*names, deadline, path = (argument.split("=")[-1] for argument in sys.argv[1:])
kernels = {name: {"seconds": 1, "floor seconds": 1} for name in names[:20]} | {names[0]: {"failure": "no"}}
run = {"card": "A", "scale": "large", "dtype": "float64", "kernels": kernels, "deadline": float(deadline)}
pathlib.Path(path).write_text(json.dumps(run))
"""


def test_resuming_runs_the_rows_that_are_left_and_those_that_failed(tmp_path, monkeypatch, capsys):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "idle.py").write_text("")
    chosen = {
        "polybench": suites.Suite(tmp_path / "script.py", (), 1),
        "models": suites.Suite(tmp_path / "idle.py", (), 3),
    }
    monkeypatch.setattr(suites, "SUITES", chosen)
    monkeypatch.setattr(suites, "why_no_gpu", lambda: None)
    monkeypatch.setattr(suites, "publish", (given := []).append)
    names = PUBLISHED["polybench"]

    assert suites.main([f"--folder={tmp_path}", "--deadline=4040"]) == 1
    assert suites.main([f"--folder={tmp_path}", "--resume", "polybench"]) == 1
    first, second = (json.loads(path.read_text()) for path in given[-1])
    assert first["deadline"] == pytest.approx(1000, abs=5)
    assert list(second["kernels"]) == [names[0], *names[20:]]
    assert f"polybench: 1 of 30 rows have no time, such as {names[0]}" in capsys.readouterr().out
    suites.main([f"--folder={tmp_path}", "polybench"])
    assert [path.name for path in given[-1]] == ["polybench-001.json"]


def _commands():
    """The commands of the pages for the scripts of the suites, and those that suites.py gives."""
    pattern = r"^python benchmarks/(suites|run|frontier|polybench|cliffs|models)\.py(.*)"
    found = [x for text in TEXTS.values() for x in re.findall(pattern, text, re.MULTILINE)]
    yield from ((script, shlex.split(rest, comments=True)) for script, rest in found)
    for name, suite in suites.SUITES.items():
        yield suite.script.stem, [*suite.options, *PUBLISHED[name], "--deadline=inf", "--json=a.json"]


@pytest.mark.parametrize("script", ["suites", "run", "frontier", "polybench", "cliffs", "models"])
def test_a_script_accepts_the_commands_that_it_is_given(script, monkeypatch):
    if script == "models":
        pytest.importorskip("transformers")
    module = importlib.import_module(script)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(module, "why_no_gpu", lambda: None, raising=False)
    commands = [arguments for name, arguments in _commands() if name == script]
    assert commands
    for arguments in commands:
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        module.parse_arguments(None)


def test_each_formula_is_a_whole_program():
    """tests/test_examples.py and tests/test_frontier.py run the defs that these quote."""
    formulas = [x for text in TEXTS.values() for x in re.findall(r"```nau\n(.*?)```", text, re.DOTALL)]
    assert formulas and all(formula.startswith("# examples/") for formula in formulas)
    for formula in formulas:
        nautilus.parse(formula, re.findall(r"^def (\w+)", formula, re.MULTILINE)[-1])


def test_the_python_of_the_readme_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(re.search(r"```python\n(.*?)```", TEXTS["README.md"], re.DOTALL)[1], names := {})
    assert (names["c"] == names["a"] @ names["b"]).all()


def test_the_command_of_the_gallery_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    result = CliRunner().invoke(app, shlex.split(re.search(r"^nautilus (.*)", TEXTS["docs/gallery.md"], re.M)[1]))
    assert result.exit_code == 0 and "softmax" in result.output, result.output


@pytest.mark.parametrize("page", TEXTS)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", TEXTS[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
        text = ((ROOT / page).parent / file if file else ROOT / page).read_text(encoding="utf-8")
        headings = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in re.findall(r"^#+ (.*)", text, re.M)]
        assert anchor in ("", *headings), (file, anchor)
