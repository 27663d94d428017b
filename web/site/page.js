// The form and the files go to the worker, and what it answers is shown. Only its templates write markup.
import { Engine } from "./engine.js";

const IN_ADDRESS = ["on", "kind", "budget", "unit"];
const OF_A_MODEL = ["precision", "resize", "weights", "prompt_tokens"];
const SAVED = { report: ["edgemeter-report.html", "text/html"], csv: ["edgemeter-devices.csv", "text/csv"] };
const TYPING_MS = 250;

const $ = (selector) => document.querySelector(selector);
const form = $("#question");
const fields = form.elements;
const engine = new Engine(({ share, stage }) => showStatus(stage, share));
const opened = new Set(); // the devices whose rows are open
let models = [];
let asked = 0; // counts the questions, so that a late answer is dropped

function showStatus(text, share) {
  const bar = $("#status progress");
  bar.hidden = share === null;
  if (typeof share === "number") bar.value = share;
  else bar.removeAttribute("value");
  if ($("#status span").textContent !== text) $("#status span").textContent = text;
}

function showError(text) {
  $("#error").hidden = !text;
  $("#error").textContent = text ?? "";
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The reply, with a status while it is awaited.
async function ask(status, name, ...values) {
  await ready;
  showStatus(status);
  const reply = await engine.call(name, ...values);
  showStatus("", null);
  if (reply.crashed) showModels({ models: [] });
  return reply;
}

function readAddress() {
  const kept = new URLSearchParams(location.hash.slice(1));
  for (const name of IN_ADDRESS) {
    fields[name].value = kept.get(name) ?? "";
    if (fields[name].selectedIndex === -1) fields[name].selectedIndex = 0;
  }
}

function writeAddress() {
  const names = IN_ADDRESS.filter((name) => fields[name].value && (name !== "unit" || fields.budget.value));
  const kept = String(new URLSearchParams(names.map((name) => [name, fields[name].value])));
  history.replaceState(null, "", kept ? `#${kept}` : location.pathname + location.search);
}

function showModels(found) {
  models = found.models;
  opened.clear();
  $("#welcome").hidden = models.length > 0;
  $("#models").hidden = form.hidden = models.length === 0;
  $("#result").hidden = true;
  $("#models ul").replaceChildren(...models.map(modelItem));
  $("[data-choose=beside]").hidden = models.length > 1;
  const has = { language: found.isLanguage, ops: !found.isLanguage, size: found.size };
  for (const part of form.querySelectorAll("[data-for]")) part.hidden = part.disabled = !has[part.dataset.for];
  for (const name of OF_A_MODEL) fields[name].value = "";
  if (models.length && fields.unit.selectedOptions[0].hidden) fields.budget.value = "";
  if (models.length && !fields.budget.value) fields.unit.value = found.isLanguage ? "tokens/s" : "ms";
  fields.resize.placeholder = found.size ?? "";
  const free = ["dims", "shapes"].flatMap((group) => Object.entries(found[group] ?? {}).map((each) => freeField(group, ...each)));
  $("#free p").textContent = found.inputs?.join("; ") ?? "";
  $("#free").replaceChildren($("#free legend"), $("#free p"), ...free);
  $("#free").hidden = free.length === 0;
}

function modelItem(name, place) {
  const remove = element("button", { type: "button", ariaLabel: `Remove ${name}` }, "✕");
  remove.onclick = async () => {
    await useModels(await ask("Removing it", "remove", place));
    $(models.length ? "#models > button" : "#welcome button").focus();
  };
  return element("li", {}, (models.length > 1 ? `${"AB"[place]}: ` : "") + name, remove);
}

function freeField(group, name, placeholder) {
  const input = element("input", { placeholder, autocomplete: "off", inputMode: group === "dims" ? "numeric" : "text" });
  Object.assign(input.dataset, { group, name });
  return element("label", {}, name, input);
}

async function useModels(found) {
  showError(found.error);
  if (found.error) return;
  showModels(found);
  if (models.length) ($("#free input") ?? $("#models ul")).focus();
  await answer();
}

async function openFiles(files, adds) {
  if (files.length) await useModels(await ask("Reading the model", "open", files, adds));
}

async function answer() {
  writeAddress();
  const number = ++asked;
  const free = [...form.querySelectorAll("#free input")];
  showError();
  if (!models.length || free.some((input) => !input.value.trim())) return void ($("#result").hidden = true);
  const question = Object.fromEntries([...IN_ADDRESS, ...OF_A_MODEL].map((name) => [name, fields[name].value]));
  for (const group of ["dims", "shapes"]) {
    const own = free.filter((input) => input.dataset.group === group);
    question[group] = Object.fromEntries(own.map((input) => [input.dataset.name, input.value]));
  }
  $("#result").ariaBusy = "true";
  const reply = await ask("Predicting", "answer", JSON.stringify(question));
  if (number !== asked) return;
  showError(reply.error);
  $("#result").hidden = Boolean(reply.error);
  if (!reply.error) showAnswer(reply);
  $("#result").ariaBusy = "false";
}

function showAnswer({ html, without, command }) {
  $("#answer").innerHTML = html;
  $("#command").textContent = command;
  $("#without").hidden = without.length === 0;
  $("#without summary").textContent = `No predictor runs this on ${without.length} other device${without.length > 1 ? "s" : ""}`;
  $("#without p").textContent = without.join(", ");
  for (const row of $("#answer").querySelectorAll("details")) row.open = opened.has(row.dataset.device);
}

async function fill(place, status, name, ...values) {
  place.replaceChildren(element("p", { className: "warning" }, `${status}…`));
  const { html, error } = await ask(status, name, ...values);
  if (error) place.replaceChildren(element("p", { className: "failed" }, error));
  else place.innerHTML = html;
}

async function save(kind) {
  const { text, error } = await ask("Writing it", kind);
  showError(error);
  if (error) return;
  const [download, type] = SAVED[kind];
  const link = element("a", { download, href: URL.createObjectURL(new Blob([text], { type })) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

async function copyCommand() {
  try {
    await navigator.clipboard.writeText($("#command").textContent);
    showStatus("The command is copied.", null);
  } catch {
    getSelection().selectAllChildren($("#command"));
    $("#command").scrollIntoView();
  }
}

async function start() {
  const found = await engine.call("start");
  showStatus("", null);
  showError(found.error);
  const choices = { kind: found.kinds, precision: found.precisions, weights: found.weights };
  for (const [name, own] of Object.entries(choices)) fields[name].append(...(own ?? []).map((each) => new Option(each)));
  readAddress();
}

const ready = start();

let typing;
form.oninput = ({ target }) => {
  clearTimeout(typing);
  $("#result").ariaBusy = "true";
  typing = setTimeout(answer, target.tagName === "SELECT" ? 0 : TYPING_MS);
};
form.onsubmit = (event) => event.preventDefault();
onhashchange = () => (readAddress(), answer());

for (const button of document.querySelectorAll("[data-choose]")) {
  button.onclick = () => Object.assign($("#picker"), { value: "", title: button.dataset.choose }).click();
}
$("#picker").onchange = ({ target }) => openFiles([...target.files], target.title === "beside");
$("#example").onclick = async () => openFiles([new File([await (await fetch("example.onnx")).blob()], "example.onnx")], false);
$("#copy").onclick = copyCommand;
for (const button of document.querySelectorAll("[data-save]")) button.onclick = () => save(button.dataset.save);

document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  openFiles([...event.dataTransfer.files], false);
};

$("#answer").addEventListener("toggle", ({ target: row }) => {
  const { device } = row.dataset;
  if (!row.open) return void opened.delete(device);
  opened.add(device);
  if (!row.querySelector(".detail").hasChildNodes()) fill(row.querySelector(".detail"), "Reading its layers", "detail", device);
}, true);

$("#answer").onclick = async ({ target }) => {
  if (!("advise" in target.dataset)) return;
  const place = Object.assign(target.parentElement, { tabIndex: -1 });
  place.focus();
  await fill(place, "Trying changes", "advice", target.closest("details").dataset.device, Number(target.dataset.advise));
};
