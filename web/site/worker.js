// Runs edgemeter's own Python, away from the page's thread. Each message is one call of `edgemeter.browser.session`.
import { loadPyodide } from "./pyodide/pyodide.mjs";

const DOWNLOADING = 0.5; // of the progress bar
const IMPORTING = 0.7;

const report = (share, stage) => postMessage({ progress: { share, stage } });

async function fetched(name, onBytes) {
  const response = await fetch(name);
  if (!response.ok) throw new Error(`${name} is missing from the site (HTTP ${response.status})`);
  const counting = new TransformStream({
    transform(chunk, next) {
      onBytes(chunk.length);
      next.enqueue(chunk);
    },
  });
  return new Response(response.body.pipeThrough(counting)).arrayBuffer();
}

// Pyodide then finds its own files in the browser's cache.
async function download() {
  const sizes = await (await fetch("sizes.json")).json();
  const total = Object.values(sizes).reduce((a, b) => a + b);
  let done = 0;
  const count = (bytes) => report((DOWNLOADING * (done += bytes)) / total, "Loading edgemeter");
  const names = Object.keys(sizes);
  const files = await Promise.all(names.map((name) => fetched(name, count)));
  return files[names.indexOf("packages.zip")];
}

async function start() {
  const packages = await download();
  report(DOWNLOADING, "Starting Python");
  const pyodide = await loadPyodide({ indexURL: new URL("pyodide/", import.meta.url).href });
  pyodide.unpackArchive(packages, "zip", { extractDir: "/packages" });
  pyodide.runPython("import sys; sys.path.insert(0, '/packages')");
  const session = pyodide.pyimport("edgemeter.browser.session").Session("/tmp/models");
  const given = pyodide.runPython(`
from edgemeter.browser.files import Given
lambda name, size, start: Given(name, int(size), lambda count: start(count).to_bytes())`);
  return { session, given };
}

const started = start();

function argumentsOf(name, values, given) {
  if (name === "start") return [(share) => report(IMPORTING + (1 - IMPORTING) * share, "Reading the devices")];
  if (name !== "open") return values;
  const [files, adds] = values;
  const reader = (file) => (count) => new Uint8Array(new FileReaderSync().readAsArrayBuffer(file.slice(0, count)));
  return [files.map((file) => given(file.name, file.size, reader(file))), adds];
}

onmessage = async ({ data: { id, name, values } }) => {
  try {
    const { session, given } = await started;
    postMessage({ id, reply: JSON.parse(session.call(name, ...argumentsOf(name, values, given))) });
  } catch (error) {
    postMessage({ id, crash: String(error.message ?? error).trim().split("\n").pop() });
  }
};
