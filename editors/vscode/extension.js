// Runs `nautilus lsp` for .nau files. Highlighting needs none of this.

const vscode = require("vscode");

let client;
let log;
let queue = Promise.resolve(); // a client cannot be stopped while it starts, so each step waits for the last

function inTurn(step) {
  queue = queue.then(step, step);
  return queue;
}

async function start() {
  let LanguageClient;
  try {
    ({ LanguageClient } = require("vscode-languageclient/node"));
  } catch (error) {
    log.error(String(error));
    vscode.window.showWarningMessage(`Nautilus only highlights until you run "npm install" in ${__dirname}.`);
    return;
  }
  const command = vscode.workspace.getConfiguration("nautilus").get("path") || "nautilus";
  const options = { documentSelector: [{ language: "nau" }], outputChannel: log };
  client = new LanguageClient("nautilus", "Nautilus", { command, args: ["lsp"] }, options);
  try {
    await client.start();
  } catch (error) {
    log.error(String(error));
    vscode.window.showErrorMessage(
      `"${command} lsp" did not start. Install Nautilus with the extra "lsp", and set nautilus.path to its command. ` +
        `The output channel "Nautilus" has the cause.`,
    );
  }
}

async function stop() {
  const last = client;
  client = undefined;
  // It rejects if the server never started, or does not answer in time.
  await last?.dispose().catch((error) => log.warn(String(error)));
}

function restart() {
  return inTurn(() => stop().then(start));
}

function activate(context) {
  log = vscode.window.createOutputChannel("Nautilus", { log: true });
  context.subscriptions.push(
    log,
    vscode.commands.registerCommand("nautilus.restart", restart),
    vscode.workspace.onDidChangeConfiguration((change) => change.affectsConfiguration("nautilus.path") && restart()),
  );
  return restart();
}

module.exports = { activate, deactivate: () => inTurn(stop) };
