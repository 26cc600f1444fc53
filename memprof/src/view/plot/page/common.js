"use strict";
// What all parts of the page share. Names in DATA come from the job, so they are only ever set as text.

const DATA = JSON.parse(document.getElementById("data").textContent);
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const SERIES = ["allocated", "reserved", "used"];
const NANOS = 1e9;

const sum = (items, read = (it) => it) => items.reduce((total, item) => total + read(item), 0);
const largest = (items, read) => items.reduce((best, item) => (read(item) > read(best) ? item : best), items[0]);
const bySize = (a, b) => b.bytes - a.bytes;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const count = (number) => number.toLocaleString("en");
const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
const capitalized = (text) => text[0].toUpperCase() + text.slice(1);

/** The number of leading items for which `isBefore` holds, by bisection. */
function partition(length, isBefore) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isBefore(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Like Rust, and unlike `toFixed`, it rounds a tie to the even digit: 1.25 is 1.2. */
const oneDecimal = (value) => (value % 1 === 0.25 ? value - 0.05 : value).toFixed(1);
const unitIndex = (bytes) =>
  Math.max(
    0,
    UNITS.findLastIndex((_, index) => bytes >= 1024 ** index),
  );

function size(bytes) {
  if (bytes == null) return "unknown";
  const unit = unitIndex(bytes);
  return `${unit ? oneDecimal(bytes / 1024 ** unit) : bytes} ${UNITS[unit]}`;
}

function duration(seconds) {
  if (seconds < 1e-3) return `${oneDecimal(seconds * 1e6)} µs`;
  if (seconds < 1) return `${oneDecimal(seconds * 1e3)} ms`;
  if (seconds < 120) return `${oneDecimal(seconds)} s`;
  return seconds < 7200 ? `${oneDecimal(seconds / 60)} min` : `${oneDecimal(seconds / 3600)} h`;
}

/** A time in nanoseconds as seconds, with no digit lost. */
const exactSeconds = (time) => (time / NANOS).toFixed(9).replace(/\.?0+$/, "");
/** The decimals of a second that tell apart the thousandths of `length`. */
const decimalsFor = (length) => clamp(Math.ceil(12 - Math.log10(length)), 1, 9);

const withoutDirectory = (name) => name.replace(/^[^ ]*\//, "");
/** A call site as `transformers/…/modeling_llama.py:66 in forward`. */
const shortSite = (name) => name.replace(/^([^ /]+)\/[^ ]{8,}\//, "$1/…/");

/** Plotly reads its labels as markup. */
function escapeLabel(text, maxChars = 200) {
  const cut = text.length > maxChars ? `…${text.slice(1 - maxChars)}` : text;
  return cut.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%{", "%&#123;");
}

const present = (children) => children.flat(Infinity).filter((child) => child);

function el(tag, properties, ...children) {
  const { dataset, ...others } = properties;
  const element = Object.assign(document.createElement(tag), others);
  Object.assign(element.dataset, dataset);
  element.append(...present(children));
  return element;
}

const muted = (...children) => el("span", { className: "muted" }, children);
const note = (...children) => el("p", { className: "muted" }, children);
const swatch = (fill) => el("i", { className: "swatch", style: `background: ${fill}` });
const legendEntry = (fill, name) => el("span", {}, swatch(fill), name);
/** `key` names the button, so that it keeps the focus when its part is drawn again. */
const button = (key, onclick, properties, ...children) =>
  el("button", { type: "button", onclick, dataset: { key }, ...properties }, children);
const bytesText = (bytes, tag = "span") =>
  el(tag, { className: "size", title: bytes == null ? "" : `${count(bytes)} bytes` }, size(bytes));
// Findings put the names of variables in backticks.
const withNames = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("var", {}, part) : part));

function heading(title, ...more) {
  return el(
    "div",
    { className: "heading" },
    el("h2", { style: `font-size: ${DATA.fontSizes[1] * 1.1}px` }, title),
    more,
  );
}

/** A command to paste, which one click selects whole. */
const command = (text) => el("code", { className: "command", title: "Click to select" }, text);

/** A bar's share of its cell. */
function shareBar(bytes, whole, fill) {
  return el(
    "td",
    { className: "share" },
    el("i", { style: `width: ${(100 * bytes) / (whole || 1)}%; background: ${fill}` }),
  );
}

const TOOLTIP = document.body.appendChild(el("div", { id: "tooltip", role: "tooltip", hidden: true }));

/** Each row is a color, a name and a text. */
function tooltipBody(title, rows, ...notes) {
  const row = ([fill, name, text]) =>
    el(
      "tr",
      { className: fill ? "" : "total" },
      el("td", {}, fill && swatch(fill), name),
      el("td", { className: "size" }, text),
    );
  return [el("b", {}, title), el("table", {}, rows.map(row)), present(notes).map((text) => note(text))];
}

/** `describe` gives the tooltip's contents for a pointer event, or nothing. */
function withTooltip(element, describe) {
  element.addEventListener("pointermove", (event) => {
    const contents = describe(event);
    TOOLTIP.hidden = !contents;
    if (!contents) return;
    TOOLTIP.replaceChildren(...present([contents]));
    const [{ clientX, clientY }, { width, height }] = [event, TOOLTIP.getBoundingClientRect()];
    const fitsRight = clientX + 16 + width < document.documentElement.clientWidth;
    TOOLTIP.style.left = `${Math.max(4, fitsRight ? clientX + 16 : clientX - 16 - width)}px`;
    TOOLTIP.style.top = `${Math.max(4, Math.min(clientY + 16, innerHeight - height - 8))}px`;
  });
  element.addEventListener("pointerleave", () => (TOOLTIP.hidden = true));
  return element;
}

/** Each part is a name, its bytes and its color. */
function stackedBar(title, parts) {
  const shown = parts.filter(([, bytes]) => bytes > 0);
  const bar = el(
    "div",
    { className: "bar" },
    shown.map(([, bytes, fill]) => el("i", { style: `flex: ${bytes}; background: ${fill}` })),
  );
  const rows = [
    ...shown.map(([name, bytes, fill]) => [fill, name, size(bytes)]),
    [null, "total", size(sum(shown, (it) => it[1]))],
  ];
  return withTooltip(bar, () => tooltipBody(title, rows));
}
