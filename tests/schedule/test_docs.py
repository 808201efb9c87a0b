"""What the tutorial, the page for users of Triton and Halide, and the pages on scheduling show is true.

A block without a def continues the last def of its kernel's name. A block of text after it is its error, and a comment
such as `# 2 kernels` on a schedule's first line is its number of kernels. A block of shell commands or of Python finds
the program before it in a file named after its kernel, and a block of text after it is what it prints.
"""

import re
import shlex

import pytest
from support import EXAMPLES, check, completed
from typer.testing import CliRunner

import nautilus
from nautilus.cli.main import app
from nautilus.errors import ScheduleError
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.schedule.completion import SKETCHES
from nautilus.schedule.directives import FORMS, LEVELS
from nautilus.schedule.rules.fusion import FUSIONS
from nautilus.targets import TARGETS


def read(file):
    return (EXAMPLES.parent / "docs" / file).read_text(encoding="utf-8")


PAGES = {
    name: read(f"{name}.md")
    for name in ("tutorial", "schedules", "fusion", "patterns", "data", "recurrences", "from-triton-and-halide")
}
SMALL = {"T": "bf16", "M": 70, "N": 200, "K": 72, "H": 37, "W": 100, "S": 150, "L": 200, "D": 64}
LARGE = {"T": "bf16", "M": 4096, "N": 4096, "K": 4096}


def blocks(page):
    """By its line in the page: each block's kernel, its whole program, and its error."""
    text, algorithms, found = PAGES[page], {}, {}
    for match in re.finditer(r"```nau\n(.*?)```\n(?:\n```text\n(.*?)\n```)?", text, re.DOTALL):
        block, error = match.groups()
        word, kernel = re.match(r"(def|schedule) (\w+)", block).groups()
        if word == "def":
            algorithms[kernel] = re.split(r"^schedule ", block, flags=re.MULTILINE)[0]
        line = text.count("\n", 0, match.start()) + 1
        found[f"{page}.md:{line}"] = kernel, block if word == "def" else algorithms[kernel] + block, error
    return found


BLOCKS = {place: block for page in PAGES for place, block in blocks(page).items()}
STEPS = {
    int(number): next(iter(blocks("tutorial").values()))[1] + schedule
    for number, schedule in re.findall(r"^## (\d+)\. .*?```nau\n(.*?)```", PAGES["tutorial"], re.DOTALL | re.MULTILINE)
}


def scripts(page):
    """By its line in the page: each script's language, its text, what it prints, and the block before it."""
    text, found = PAGES[page], {}
    for match in re.finditer(r"```(sh|python)\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.DOTALL):
        line = text.count("\n", 0, match.start()) + 1
        earlier = [block for place, block in blocks(page).items() if int(place.partition(":")[2]) < line]
        found[f"{page}.md:{line}"] = *match.groups(), earlier[-1]
    return found


SCRIPTS = {place: script for page in PAGES for place, script in scripts(page).items()}


def program_with(words):
    (text,) = (text for _, text, _ in BLOCKS.values() if words in text)
    return text


def sizes_for(text):
    signature = re.sub(r"\w+:", "", text.split("{")[0])
    return {name: value for name, value in SMALL.items() if re.search(rf"\b{name}\b", signature)}


def test_no_block_is_missed():
    outputs = [error for _, _, error in BLOCKS.values()] + [printed for _, _, printed, _ in SCRIPTS.values()]
    fences = sum(page.count("```") for page in PAGES.values())
    assert 2 * (len(BLOCKS) + len(SCRIPTS) + len(list(filter(None, outputs)))) == fences
    assert list(STEPS) == list(range(1, 12))


@pytest.mark.parametrize("place", [place for place, (_, _, error) in BLOCKS.items() if not error])
def test_an_example_gives_the_reference(place, device):
    _, text, _ = BLOCKS[place]
    source = check(text, None, device, **sizes_for(text))
    for count in re.findall(r"\{ +#.*?(\d+) kernel", text):
        assert source.count("__global__") == int(count)


@pytest.mark.parametrize("place", [place for place, (_, _, error) in BLOCKS.items() if error])
def test_an_error_is_the_real_one(place, tmp_path, monkeypatch):
    kernel, text, error = BLOCKS[place]
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"{kernel}.nau").write_text(text)
    with pytest.raises(ScheduleError) as caught:
        nautilus.load(f"{kernel}.nau", device="cpu", target="sm_90a").given(**sizes_for(text)).source()
    assert str(caught.value) == error


@pytest.mark.parametrize("place", SCRIPTS)
def test_a_script_runs_and_prints_what_is_shown(place, tmp_path, monkeypatch):
    language, script, printed, (kernel, text, _) = SCRIPTS[place]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path / "records"))
    (tmp_path / f"{kernel}.nau").write_text(text)
    if language == "python":
        exec(script, {})
        return
    for command in script.replace("--seconds 30", "--trials 2").splitlines():
        program, *arguments = shlex.split(command)
        result = CliRunner().invoke(app, [*arguments, "--device", "cpu"], catch_exceptions=False)
        assert (program, result.exit_code) == ("nautilus", 0), result.output
    assert printed in (None, result.stdout)


def test_the_knobs_of_triton_give_one_kernel_on_tensor_cores():
    schedule = completed(program_with("BLOCK_SIZE_K"), **LARGE)
    assert re.search(r"tensorize\((wg)?mma\)", schedule)
    assert "compute_root" not in schedule


def test_a_large_chain_of_stencils_slides_through_one_kernel():
    assert "store_at" in completed(program_with("def two_sweeps"), H=2048, W=2048)


def large(step):
    return nautilus.parse(STEPS[step], device="cpu", target="sm_90a").given(**LARGE)


@pytest.mark.parametrize("step", STEPS)
def test_a_step_is_as_written_and_neither_spills_nor_serializes(step):
    assert "# added" not in large(step).schedule()
    binary = compile_cuda(large(step).source(), TARGETS["sm_90a"])
    assert [usage.stack_bytes for usage in binary.functions.values()] == [0]
    assert not binary.wgmma_serialized


@pytest.mark.parametrize(
    ("step", "limit", "quotes"), re.findall(r"^\| (\d+) \| `(.*?)` \|(.*)\|$", PAGES["tutorial"], re.MULTILINE)
)
def test_explain_says_what_the_tutorial_quotes(step, limit, quotes):
    (report,) = large(int(step)).explain().kernels
    assert report.limit == limit
    assert [quote for quote in re.findall(r'"(.*?)"', quotes) if quote not in " ".join(report.findings)] == []


@pytest.mark.parametrize("name", FORMS)
def test_the_reference_has_a_row_for_each_directive_and_option(name):
    page = PAGES["schedules"]
    assert re.search(rf"^(\| )?`{name}\(", page, re.MULTILINE)
    for option in FORMS[name].options:
        assert re.search(rf"^\| `[^`]*\b{option}=", page, re.MULTILINE), option
    slots = (*FORMS[name].args, *FORMS[name].options.values())
    assert [word for slot in slots if slot.kind == "word" for word in slot.choices if word not in page] == []


def test_the_pages_name_each_level_sketch_and_way_to_fuse():
    assert [word for word in (*LEVELS, *SKETCHES) if f"`{word}`" not in PAGES["schedules"]] == []
    assert [word for word in FUSIONS if f"| `{word}` |" not in PAGES["fusion"]] == []
