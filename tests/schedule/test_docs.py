"""What the tutorial and the pages on schedules, fusion, patterns and data show is true.

A block without a def continues the last def of its kernel's name. A block of text after it is its error, and a comment
such as `# 2 kernels` on a schedule's first line is its number of kernels.
"""

import re

import pytest
from support import EXAMPLES, check

import nautilus
from nautilus.errors import ScheduleError
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.schedule.completion import SKETCHES
from nautilus.schedule.directives import FORMS, LEVELS
from nautilus.schedule.rules.fusion import FUSIONS
from nautilus.targets import TARGETS

PAGES = {
    name: (EXAMPLES.parent / "docs" / f"{name}.md").read_text(encoding="utf-8")
    for name in ("tutorial", "schedules", "fusion", "patterns", "data", "recurrences")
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


def sizes_for(text):
    signature = re.sub(r"\w+:", "", text.split("{")[0])
    return {name: value for name, value in SMALL.items() if re.search(rf"\b{name}\b", signature)}


def test_no_block_is_missed():
    assert len(BLOCKS) == sum(page.count("```nau") for page in PAGES.values())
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


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_headings(page):
    for file, anchor in re.findall(r"\]\(([\w.]*)#?([\w-]*)\)", PAGES[page]):
        text = (EXAMPLES.parent / "docs" / (file or f"{page}.md")).read_text(encoding="utf-8")
        headings = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in re.findall(r"^#+ (.*)", text, re.M)]
        assert anchor in ("", *headings), (file, anchor)
