"""`nautilus lsp` in a process of its own, with the client of pygls as the editor."""

import asyncio
import os
import sys
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from lsprotocol import types
from pygls.lsp.client import LanguageClient
from pygls.workspace import PositionCodec
from typer.testing import CliRunner

from nautilus.cli.main import app
from nautilus.lang.syntax.source import Source
from nautilus.lsp.positions import Positions

ROOT = Path(__file__).parents[2]
URI = "file:///kernels/a%20b.nau"
BOLD = "\U0001d417"  # a letter that takes two units of UTF-16
COMMAND = "from nautilus.cli.main import main\nif __name__ == '__main__':\n    main()\n"
NORMS = """def norms(X: T[M, N]) -> Y: T[M] {
  Square[i, j] = X[i, j] * X[i, j]
  Y[i] = sqrt(sum(Square[i, j] for j))
}
schedule norms { Y: split(i, 4) -> io, ii; bind(io, to=block) }
"""
FAULTS = """
import os, pathlib, time
if __name__ != "__main__":  # in a worker
    from nautilus.lsp import checks, placements

    def check(program, real=checks.check):
        print("Content-Length: 2\\r\\n\\r\\nno", flush=True)
        if program.definitions[0].name == "raises":
            raise KeyError("a bug")
        if program.definitions[0].name == "dies":
            os._exit(3)
        real(program)

    def never(*_):
        pathlib.Path("starting").write_text(str(os.getpid()))
        os.rename("starting", "worker")
        time.sleep(100)

    checks.check, placements.SearchSpace = check, never
"""


class Editor(LanguageClient):
    def __init__(self):
        super().__init__("test", "1")
        self.version, self.faults, self.status, self.log = 0, [], None, ""
        self.published = defaultdict(asyncio.Queue)

        @self.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def published(params):
            self.published[params.version].put_nowait(params.diagnostics)

    def report_server_error(self, error, source):
        self.faults.append(error)

    async def server_exit(self, server):
        self.status, self.log = server.returncode, (await server.stderr.read()).decode()

    def show(self, text):
        self.version += 1
        if self.version == 1:
            self.text_document_did_open(types.DidOpenTextDocumentParams(types.TextDocumentItem(URI, "nau", 1, text)))
        else:
            document = types.VersionedTextDocumentIdentifier(self.version, URI)
            change = types.TextDocumentContentChangeWholeDocument(text)
            self.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))

    async def diagnostics(self):
        found = await self.published[self.version].get()
        return [(str(diagnostic.range), diagnostic.message) for diagnostic in found]

    async def hover(self, line, character):
        found = await self.text_document_hover_async(types.HoverParams(*at(line, character)))
        return found and found.contents.value

    async def full_hover(self, line, character):
        while "still being" in (text := await self.hover(line, character)):
            pass
        return text

    async def complete(self, line, character, trigger=None):
        context = trigger and types.CompletionContext(types.CompletionTriggerKind.TriggerCharacter, trigger)
        return await self.text_document_completion_async(types.CompletionParams(*at(line, character), context))


def at(line, character):
    return types.TextDocumentIdentifier(URI), types.Position(line, character)


@asynccontextmanager
async def editing(folder, script):
    """Starts the command in a folder whose files have the names of modules, and ends it as an editor does."""
    (folder / "bin").mkdir()
    (folder / "bin" / "nautilus").write_text(script)
    (folder / "socket.py").write_text("raise SystemExit('a file of the user was run')")
    editor, environment = Editor(), os.environ | {"PYTHONPATH": str(ROOT)}
    await editor.start_io(sys.executable, str(folder / "bin" / "nautilus"), "lsp", cwd=folder, env=environment)
    try:
        async with asyncio.timeout(200):
            await editor.initialize_async(types.InitializeParams(types.ClientCapabilities()))
            editor.initialized(types.InitializedParams())
            yield editor
            await editor.shutdown_async(None)
            editor.exit(None)
            await editor.stop()
    finally:
        if editor.status is None:
            editor._server.kill()
    assert (editor.status, editor.faults) == (0, [])


def test_an_editor_gets_errors_hovers_completions_and_definitions(tmp_path):
    async def session():
        async with editing(tmp_path, COMMAND) as editor:
            editor.show(
                f"\ufeffdef f({BOLD}: f32[N]) -> Y: f32[N] {{ Y[i] = {BOLD}[i] + Z[i] }}\r\n# \f\u2028\r\ndef g("
            )
            (first, second) = await editor.diagnostics()
            assert first[0] == "0:49-0:50" and "Z" in first[1]
            assert second[0] == "2:5-2:6" and second[1].startswith("this ( is not closed\nadd )")
            found = await editor.text_document_definition_async(types.DefinitionParams(*at(0, 41)))
            assert (found.uri, str(found.range)) == (URI, "0:7-0:9")

            editor.show(NORMS)
            assert await editor.diagnostics() == []
            assert "Square: f32[M, N]" in (square := await editor.full_hover(1, 3)) and "Inlined" in square
            result = await editor.full_hover(4, 17)
            assert "Y_sum: f32[M]" in result and "`Y_sum`: Computed at `Y.io`, 4 at a time" in result
            assert "Assumed: `M=1024,N=1024,T=f32`" in result
            assert "split(i, 8, 4) -> i0, i1, i2" in await editor.hover(4, 22)
            assert "A loop of `Y`" in await editor.hover(4, 49)
            assert await editor.hover(3, 0) is None and await editor.hover(99, 99) is None

            editor.show(NORMS.replace(") }", ")\n Y_sum: compute_at(Y.i"))
            items = await editor.complete(5, 22)
            assert [(x.label, str(x.text_edit.range)) for x in items] == [("io", "5:21-5:22"), ("ii", "5:21-5:22")]
            assert not await editor.complete(2, 14, trigger="(") and await editor.complete(2, 14)

            too_many = NORMS.replace("(i, 4)", "(i, 2048)").replace("io, to=block", "ii, to=thread")
            editor.show("# nautilus: --set M=4096,N=8,T=f32\n" + too_many)
            assert await editor.diagnostics() == []  # by the quick job
            ((place, message),) = await editor.diagnostics()
            assert place == "5:51-5:53" and "2048 threads" in message
            editor.show("\n# nautilus: --set M=4096,N=8,T=f32\n" + too_many)
            while not (moved := await editor.diagnostics()):
                pass
            assert moved == [("6:51-6:53", message)]

            editor.show("#" * 1_000_001)
            assert "a b.nau is larger than the limit" in (await editor.diagnostics())[0][1]
            editor.text_document_did_close(types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(URI)))
            assert not await editor.published[None].get()
        assert editor.log == ""

    asyncio.run(session())


def test_a_compiler_that_fails_prints_or_never_ends_does_not_stop_the_server(tmp_path):
    async def session():
        async with editing(tmp_path, FAULTS + COMMAND) as editor:
            body = "(X: f32[N]) -> Y: f32[N] { Y[i] = X[i] }\n"
            editor.show(f"{NORMS}def raises{body}def dies{body}")
            raised, died = await editor.diagnostics()
            assert raised[0] == "5:4-5:10" and "KeyError: 'a bug'\nthis is a bug in Nautilus" in raised[1]
            assert died[0] == "6:4-6:8" and "ended with status 3" in died[1]
            while not (tmp_path / "worker").exists():
                await asyncio.sleep(0.05)
            worker = Path("/proc", (tmp_path / "worker").read_text())

            hovering = asyncio.create_task(editor.hover(4, 17))
            assert [item.label for item in await editor.complete(4, 48)] == ["io", "ii", "j"]
            assert "Y: f32[M]" in await hovering and "still being completed" in await hovering
            assert worker.exists()
            editor.show(NORMS.replace("sqrt", "sqr"))
            assert "did you mean sqrt?" in (await editor.diagnostics())[0][1]
            while worker.exists():  # the edit has made its job useless
                await asyncio.sleep(0.05)
        assert "Content-Length: 2" in editor.log and "Traceback" in editor.log

    asyncio.run(session())


@pytest.mark.parametrize(("encoding", "character"), [("utf-8", 10), ("utf-16", 5), ("utf-32", 4)])
def test_positions_are_in_the_units_that_were_agreed(encoding, character):
    sent = f"\ufeff{BOLD}\u00e9 x\r\ry"
    positions = Positions(sent, Source(sent, ""), PositionCodec(encoding))
    assert positions.offset(types.Position(0, character)) == 3
    assert str(positions.between(3, 4)) == f"0:{character}-0:{character + 1}"
    assert [positions.offset(types.Position(*x)) for x in ((0, 0), (0, 99), (2, 0), (3, 0))] == [0, 4, 6, 7]


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygls.lsp.server", None)
    result = CliRunner().invoke(app, ["lsp", "--stdio"])
    assert (result.exit_code, result.stdout) == (1, "")
    assert "needs the pygls package" in result.stderr and "[lsp]" in result.stderr
