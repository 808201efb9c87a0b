"""The Language Server Protocol over standard input and output. No handler here waits long, or runs the compiler."""

import asyncio
import logging
import os
import sys
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from nautilus import __version__
from nautilus.errors import NautilusError, Span
from nautilus.lsp.completion import proposals, word_start
from nautilus.lsp.document import Document, Finding, Version
from nautilus.lsp.hover import TENSORS, describe_symbol, describe_tensor
from nautilus.lsp.outline import Item, Token
from nautilus.lsp.positions import Positions
from nautilus.lsp.reports import Report
from nautilus.lsp.symbols import Symbol, symbol_at
from nautilus.lsp.workers import CHECK, PLACE, Workers

_PAUSE = 0.15  # seconds without an edit, before a text is checked
_PATIENCE = 1.5  # seconds that a hover waits for each job, before it says what it has
_AT_ONCE = 2  # jobs of each kind: one for errors, and one for a hover


class Server(LanguageServer):
    """The open documents, and the handlers of an editor's messages."""

    def __init__(self, workers: Workers) -> None:
        # With whole texts, pygls applies no edit by its own idea of where lines end.
        super().__init__("nautilus", __version__, types.TextDocumentSyncKind.Full)
        self.was_shut_down = False
        self._workers = workers
        self._job_slots = {job: asyncio.Semaphore(_AT_ONCE) for job in (CHECK, PLACE)}
        self._documents: dict[str, Document] = {}
        self._diagnosing: dict[str, asyncio.Task[None]] = {}

    def changed(self, uri: str) -> None:
        """Takes in a document's new text, and starts checking it in place of the old one."""
        sent = self.workspace.get_text_document(uri)
        version = Version(sent.source, sent.filename or uri)
        self._documents.setdefault(uri, Document(version, self._workers, self._job_slots)).version = version
        if uri in self._diagnosing:
            self._diagnosing[uri].cancel()
        self._diagnosing[uri] = asyncio.create_task(self._diagnose(uri, sent.version))

    def closed(self, uri: str) -> None:
        if uri in self._documents:
            self._diagnosing.pop(uri).cancel()
            self._documents.pop(uri).close()
            self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    def shut_down(self) -> None:
        self.was_shut_down = True
        for uri, document in self._documents.items():
            self._diagnosing[uri].cancel()
            document.close()

    async def hover(self, uri: str, position: types.Position) -> types.Hover | None:
        if (found := self._symbol(uri, position)) is None:
            return None
        (item, name, symbol), document = found, self._documents[uri]
        version, text = document.version, describe_symbol(symbol)
        if symbol.kind in TENSORS and not symbol.owner:
            unit = version.unit_of(item)
            checked = await _soon(document.check(unit))
            is_worth_placing = checked and checked.types and (name.text in checked.types or symbol.kind == "stage")
            placed = await _soon(document.place(unit, version.block_number(item))) if is_worth_placing else None
            text = describe_tensor(name.text, symbol, checked, placed)
        contents = types.MarkupContent(types.MarkupKind.Markdown, text)
        return types.Hover(contents, self._positions(version).between(name.start, name.end))

    def definition(self, uri: str, position: types.Position) -> types.Location | None:
        found = self._symbol(uri, position)
        if found is None or (origin := found[2].origin) is None:
            return None
        return types.Location(uri, self._positions(self._documents[uri].version).between(origin.start, origin.end))

    def completion(self, params: types.CompletionParams) -> list[types.CompletionItem]:
        if (document := self._documents.get(params.text_document.uri)) is None:
            return []
        version, positions = document.version, self._positions(document.version)
        offset = positions.offset(params.position)
        item = version.outline.item_at(offset)
        if params.context and params.context.trigger_character and not (item and item.kind == "schedule"):
            return []  # in a formula, a list at each bracket would be in the way
        stages = document.stages_of(version.unit_of(item)) if item else {}
        replaced = positions.between(word_start(version.outline, offset), offset)
        return [
            types.CompletionItem(
                label,
                kind=types.CompletionItemKind[kind],
                detail=detail or None,
                sort_text=f"{at:05}",
                text_edit=types.TextEdit(replaced, label),
            )
            for at, (label, kind, detail) in enumerate(proposals(version.outline, offset, stages))
        ]

    def _positions(self, version: Version) -> Positions:
        return Positions(version.text, version.source, self.workspace.position_codec)

    def _symbol(self, uri: str, position: types.Position) -> tuple[Item, Token, Symbol] | None:
        if (document := self._documents.get(uri)) is None:
            return None
        version = document.version
        offset = self._positions(version).offset(position)
        item, name = version.outline.item_at(offset), version.outline.name_at(offset)
        if item is None or name is None:
            return None
        symbol = symbol_at(version.outline, item, name, document.stages_of(version.unit_of(item)))
        return (item, name, symbol) if symbol else None

    async def _diagnose(self, uri: str, number: int | None) -> None:
        """Publishes a document's diagnostics after a pause, and again whenever a job changes them."""
        await asyncio.sleep(_PAUSE)
        document, published = self._documents[uri], None
        try:
            document.forget_outdated()
            async for findings in document.findings():
                diagnostics = self._diagnostics(document.version, findings)
                if diagnostics != published:
                    self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, diagnostics, number))
                    published = diagnostics
        except Exception:
            logging.exception("could not check %s", uri)

    def _diagnostics(self, version: Version, findings: Iterable[Finding]) -> list[types.Diagnostic]:
        """Converts the reports' errors to the protocol's diagnostics, in order and without repeats."""
        positions = self._positions(version)
        found: dict[tuple[int, int, str], types.Diagnostic] = {}

        def add(error: NautilusError, fallback: Span, severity: types.DiagnosticSeverity) -> None:
            span, message = error.span or fallback, "\n".join(filter(None, (error.message, error.hint)))
            diagnostic = types.Diagnostic(positions.of_span(span), message, severity, source="nautilus")
            found.setdefault((span.line, span.column, error.message), diagnostic)

        if version.refusal:
            add(version.refusal, version.source.span(0, 0), types.DiagnosticSeverity.Error)
        for unit, report in findings:
            for error in report.errors:
                add(error, unit.own.title, types.DiagnosticSeverity.Error)
            if report.failure:
                failure = NautilusError(f"this could not be checked: {report.failure}")
                add(failure, unit.own.title, types.DiagnosticSeverity.Warning)
        return [found[key] for key in sorted(found)]


async def _soon(job: Coroutine[Any, Any, Report]) -> Report | None:
    """Waits briefly for a job's report. After that it returns None, and the job goes on for a later request."""
    try:
        return await asyncio.wait_for(job, _PATIENCE)
    except TimeoutError:
        return None


def _register(server: Server) -> None:
    """Gives pygls the handlers. It sets attributes on them, so they cannot be methods."""

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def did_open(params: types.DidOpenTextDocumentParams) -> None:
        server.changed(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def did_change(params: types.DidChangeTextDocumentParams) -> None:
        server.changed(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def did_close(params: types.DidCloseTextDocumentParams) -> None:
        server.closed(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    async def hover(params: types.HoverParams) -> types.Hover | None:
        return await server.hover(params.text_document.uri, params.position)

    @server.feature(types.TEXT_DOCUMENT_DEFINITION)
    def definition(params: types.DefinitionParams) -> types.Location | None:
        return server.definition(params.text_document.uri, params.position)

    @server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=["(", ".", "="]))
    def completion(params: types.CompletionParams) -> list[types.CompletionItem]:
        return server.completion(params)

    @server.feature(types.SHUTDOWN)
    def shutdown(params: None) -> None:
        server.shut_down()


def serve(preload: Sequence[str] = ()) -> int:
    """Serves one editor until it leaves, and returns the exit status. `preload` is as for Workers."""
    # The protocol gets standard output to itself. Whatever else is printed, here or in a worker, goes to the log.
    sys.stdout.flush()
    protocol = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    logging.basicConfig(level=logging.ERROR)
    server = Server(Workers(preload))
    _register(server)
    server.start_io(sys.stdin.buffer, protocol)
    return 0 if server.was_shut_down else 1
