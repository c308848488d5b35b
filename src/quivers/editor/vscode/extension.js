// Starts `quivers lsp`. Highlighting works without it.
const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const command = workspace.getConfiguration("quivers").get("command");
  // Not in the opened folder, where Windows would look for the command first.
  const server = { command, args: ["lsp"], options: { cwd: __dirname } };
  client = new LanguageClient("quivers", "Quivers", server, { documentSelector: [{ language: "qvr" }] });
  return client.start();
};

exports.deactivate = () => client?.stop();
