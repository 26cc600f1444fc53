"use strict";
// What the page and its charts share. Names in DATA come from the job, so they are only ever set as text.

const DATA = JSON.parse(document.getElementById("data").textContent);
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

const themeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const color = (index) => DATA.colors[index % DATA.colors.length];
const unitIndex = (bytes) => Math.max(0, Math.min(4, Math.floor(Math.log2(Math.abs(bytes) || 1) / 10)));

function size(bytes) {
  if (bytes == null) return "unknown";
  const unit = unitIndex(bytes);
  return `${(bytes / 1024 ** unit).toFixed(unit ? 1 : 0)} ${UNITS[unit]}`;
}

function duration(seconds) {
  if (seconds < 1) return `${(seconds * 1e3).toFixed(1)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function frameLabel(frame) {
  const file = (frame.file ?? frame.library ?? "").split("-packages/").pop();
  const name = frame.file?.includes("-packages/") ? file : file.split("/").pop();
  return name + (frame.line ? `:${frame.line}` : "") + (frame.function ? ` in ${frame.function}` : "");
}

/** Plotly reads its labels as markup. */
function escapeLabel(text, maxChars = 200) {
  const cut = text.length > maxChars ? `${text.slice(0, maxChars - 1)}…` : text;
  return cut.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%{", "%&#123;");
}

function el(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child));
  return element;
}

function labelOf(track) {
  const recording = DATA.recordings[track.recording];
  if (DATA.recordings.length === 1) return track.label;
  const hosts = new Set(DATA.recordings.map((each) => each.hostname));
  const where = hosts.size > 1 ? recording.hostname : recording.summary.path.split(/[\\/]/).pop();
  return DATA.overlay ? track.label : `${track.label}, ${where}`;
}
