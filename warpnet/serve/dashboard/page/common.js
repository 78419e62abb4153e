"use strict";
// Nothing on this page is built from markup: every string becomes a text node or an attribute's value.

const $ = id => document.getElementById(id);
const state = {
  key: sessionStorage.getItem("key"), models: [], devices: [], samples: [], entries: [], span: 60, logsText: false,
  pausedEntries: null, // what the log shows while it is paused
};

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter(child => child !== null));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const faint = text => html("span", {class: "faint"}, text);

function bar(share, colour) {
  const filled = html("i", {class: colour});
  filled.style.width = `${100 * Math.max(0, Math.min(share || 0, 1))}%`;
  return html("span", {class: "bar"}, filled);
}

// Replaces a node's children. If a button among them has the focus, the one that takes its place gets it.
function refill(node, ...children) {
  const buttons = () => [...node.querySelectorAll("button")], focused = buttons().indexOf(document.activeElement);
  node.replaceChildren(...children);
  buttons()[focused]?.focus({preventScroll: true});
}

// Busy buttons use aria-disabled, since a disabled one loses the focus.
const choices = (values, chosen, choose, busy = false) => values.map(([value, label]) => html("button", {
  type: "button",
  "aria-pressed": String(value === chosen),
  "aria-disabled": String(busy),
  onclick: () => busy || choose(value),
}, label));

// Each column is [heading, cell of a row, class].
const tableRows = (columns, rows) => [
  html("thead", {}, html("tr", {}, columns.map(([heading, , kind = ""]) => html("th", {class: kind === "number" && kind}, heading)))),
  html("tbody", {}, rows.map((row, index) =>
    html("tr", {}, columns.map(([, cell, kind = ""]) => html("td", {class: kind}, cell(row, index)))))),
];

const digits = value => String(Number(value.toPrecision(3)));

function scaled(value, units, step) {
  if (value === null) return "–";
  let index = 0;
  for (; value >= 999.5 && index < units.length - 1; index++) value /= step;
  return digits(value) + units[index];
}

const amount = value => scaled(value !== null && value < 10 ? Math.round(value * 10) / 10 : value, ["", "k", "M", "G", "T"], 1000);
const duration = seconds => seconds === 0 ? "0" : scaled(seconds && seconds * 1e6, [" µs", " ms", " s"], 1000);
const size = bytes => scaled(bytes, [" B", " KiB", " MiB", " GiB", " TiB"], 1024);
const percent = share => `${(100 * share).toFixed(share < 0.095 ? 1 : 0)}%`;
const clock = seconds => new Date(seconds * 1000).toLocaleTimeString([], {hourCycle: "h23"});

const authorisation = () => state.key ? {authorization: `Bearer ${state.key}`} : {};

class ConnectionError extends Error {}

// Browsers have their own words for a request that the network failed, such as "Failed to fetch".
function connectionFailed(error) {
  throw error.name === "AbortError" ? error : new ConnectionError("The server cannot be reached.");
}

// A body with a file goes as a form.
async function post(path, body, signal) {
  const isForm = body.file instanceof File, form = new FormData();
  if (isForm) for (const [name, value] of Object.entries(body)) form.append(name, value);
  const headers = {...isForm ? {} : {"content-type": "application/json"}, ...authorisation()};
  const response = await fetch(path, {method: "POST", headers, body: isForm ? form : JSON.stringify(body), signal}).catch(connectionFailed);
  if (!response.ok) throw new Error((await response.json().catch(() => null))?.error?.message ?? `status ${response.status}`);
  return response;
}

// An "offline" message is removed when the server answers again.
const errorMessage = error => html("span", {class: error instanceof ConnectionError && "offline"}, error.message);

// Runs a control's request, and shows any refusal in the element `id`.
async function attempt(id, path, body) {
  $(id).replaceChildren();
  await post(path, body).catch(error => $(id).replaceChildren(errorMessage(error)));
}
