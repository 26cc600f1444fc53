// Lays the page out.

const CONFIG = { responsive: true, displaylogo: false, modeBarButtonsToRemove: ["select2d", "lasso2d", "autoScale2d"] };
const OPEN_FINDINGS = 4;
let selected = DATA.mainTrack;

const heading = (title, note) => make("h2", { style: `font-size: ${DATA.fontSizes[1] * 1.1}px` }, title, " ", note && make("small", {}, note));
const section = (title, note, ...children) => make("section", {}, heading(title, note), ...children);

/** It is drawn once it has its place on the page, and so its width. */
function chart(id, draw) {
  const element = make("div", { id, className: "chart" });
  element.draw = () => Plotly.react(element, ...draw(), id === "timeline" ? CONFIG : { ...CONFIG, displayModeBar: false });
  return element;
}

async function drawCharts(parent) {
  for (const element of parent.querySelectorAll(".chart")) {
    await element.draw();
    await new Promise((resume) => setTimeout(resume));
  }
}

/** Zooming or panning `source` moves the other chart's time with it. */
function linkTime(source, otherId) {
  source?.on("plotly_relayout", () => {
    const other = document.getElementById(otherId);
    const range = source._fullLayout.xaxis.range;
    if (other?._fullLayout && String(other._fullLayout.xaxis.range) !== String(range)) {
      Plotly.relayout(other, { "xaxis.range": [...range] });
    }
  });
}

function header() {
  const all = DATA.recordings.map((recording) => recording.about).filter((about) => about);
  const [first, hosts] = [all[0], new Set(DATA.recordings.map((recording) => recording.hostname))];
  const facts = [
    hosts.size > 1 ? `${hosts.size} hosts` : first.hostname,
    duration(Math.max(...all.map((about) => about.duration_seconds))),
    first.imported_from ?? `level ${first.level}`,
    `${all.reduce((sum, about) => sum + about.events, 0).toLocaleString("en")} events`,
    DATA.lostEvents ? `${DATA.lostEvents.toLocaleString("en")} lost` : "none lost",
    first.started_at?.slice(0, 19).replace("T", " ").concat(" UTC"),
  ];
  const title = DATA.recordings.length > 1 ? `${DATA.recordings.length} recordings` : (first.path?.split("/").pop() ?? "live");
  document.title = `memprof: ${title}`;
  return make("header", {}, make("h1", {}, document.title), make("div", { className: "soft" }, facts.filter((fact) => fact).join(" · ")));
}

function finding(it) {
  const host = DATA.recordings.length > 1 ? ` of ${DATA.recordings[it.recording].hostname}` : "";
  const name = [it.kind, it.cause].filter((word) => word).join(": ").replaceAll("_", " ");
  const who = `${it.pids.length > 1 ? `${it.pids.length} processes` : `process ${it.pid}`} on ${it.device}${host}`;
  const frames = [it.site, it.user_frame && it.site && place(it.user_frame) !== place(it.site) && it.user_frame];
  const code = frames.filter((frame) => frame).map((frame, index) => (index ? "from " : "") + place(frame) + (frame.source ? `\n    ${frame.source}` : ""));
  return make(
    "section",
    { className: "finding", style: `--tone: var(--${it.severity})` },
    make("h2", {}, make("span", {}, it.severity), name[0].toUpperCase() + name.slice(1), " ", make("small", {}, who)),
    make("p", {}, it.summary),
    code.length && make("code", {}, code.join("\n")),
    make("p", {}, make("b", {}, "Fix: "), it.advice),
  );
}

function findings() {
  const caveats = new Set(DATA.recordings.flatMap(({ about }) => (about ? [...about.caveats, ...about.notes] : [])));
  const none = make("section", { className: "finding", style: `--tone: var(--${caveats.size ? "soft" : "fine"})` }, make("h2", {}, "No findings"));
  const [first, rest] = [DATA.findings.slice(0, OPEN_FINDINGS), DATA.findings.slice(OPEN_FINDINGS)];
  return make(
    "div",
    { id: "findings", className: "stack" },
    DATA.jobs.filter((remarks) => remarks.length).map((remarks) => make("section", {}, remarks.join(" "))),
    first.length ? first.map(finding) : none,
    rest.length && make("details", {}, make("summary", {}, `${rest.length} more`), make("div", { className: "stack" }, rest.map(finding))),
    caveats.size && make("div", { className: "soft" }, [...caveats].join(" ")),
  );
}

/** Each part is a name, its bytes and its colour. */
function bar(parts, width = 100) {
  const piece = ([name, bytes, shade]) => make("i", { title: `${name}: ${size(bytes)}`, style: `flex: ${bytes}; background: ${shade}` });
  return make("div", { className: "bar", style: `width: ${width}%` }, parts.map(piece));
}

function keyedBar(title, parts) {
  const shown = parts.filter(([, bytes]) => bytes > 0);
  const entry = ([name, bytes, shade]) => make("span", {}, make("i", { style: `background: ${shade}` }), `${name} `, make("b", {}, size(bytes)));
  return [make("div", { className: "soft" }, title), bar(shown), make("div", { className: "key" }, shown.map(entry))];
}

function ledger(track, figures) {
  const card = DATA.recordings[track.recording].about.devices.find((it) => it.device === track.device)?.ledger;
  const own = figures.breakdown;
  const whole = card && keyedBar(`${track.device}, ${size(card.total_bytes)}`, [
    ...card.processes.map((it, index) => [`${it.title} (${it.pid})`, it.used_bytes, colour(index + 3)]),
    ["the driver and the unlisted", card.driver_reserved_bytes + card.rest_bytes, "var(--soft)"],
    ["free", card.free_bytes, "var(--hole)"],
  ]);
  const inside = own && keyedBar(`Process ${track.pid}, ${size(figures.used_bytes)}`, [
    ["live tensors", own.tensors_bytes, colour(0)],
    ["idle cache", own.idle_cache_bytes, colour(1)],
    ...own.libraries.map((it, index) => [it.name, it.bytes, colour(index + 2)]),
    ["context and unattributed", own.rest_bytes, "var(--soft)"],
  ]);
  return (whole || inside) && section("Device ledger", "at the end", whole, inside);
}

function segmentMap(track, cache) {
  const sum = (segment) => segment.blocks.reduce((total, [bytes]) => total + bytes, 0);
  const shade = (holder) => (holder ? colour(Math.max(0, track.layers.findIndex(([name]) => name === holder))) : "var(--hole)");
  const rows = track.segments.flatMap((segment) => [
    make("span", { className: "soft" }, (segment.stream ? `stream ${segment.stream.toString(16)}, ` : "") + size(sum(segment))),
    bar(segment.blocks.map(([bytes, holder]) => [holder ?? "hole", bytes, shade(holder)]), (100 * sum(segment)) / sum(track.segments[0])),
  ]);
  const note = cache && `${size(cache.idle_bytes)} idle; the largest hole is ${size(cache.largest_free_block_bytes)}`;
  return rows.length && section("Segments and holes", note, make("div", { className: "map" }, rows));
}

function comparisonSection(track) {
  const options = ["memory_allocated", "peak_memory", "execution_time"].map((value) => make("option", { value }, value.replace("_", " ")));
  const metric = Object.assign(make("select", { ariaLabel: "Metric" }, options), { value: DATA.metric });
  const bars = chart("comparison", () => comparison(track.functions, metric.value));
  metric.onchange = bars.draw;
  return section("Functions and ranges", metric, bars);
}

function details() {
  const [track, figures] = [DATA.tracks[selected], DATA.figures[selected]];
  const heat = () => section("Heatmap", "≈ is estimated from the times of allocations", chart("heatmap", () => heatmap(track.functions)));
  if (DATA.kind !== "dashboard") {
    return track.functions.length ? [DATA.kind === "heatmap" ? heat() : comparisonSection(track)] : [];
  }
  const flameSection = (id, title, boxes) => boxes.length && section(title, "click a box to zoom", chart(id, () => flame(boxes)));
  const pair = (...sections) => sections.some((it) => it) && make("div", { className: "pair" }, sections);
  return [
    track.layers.length && section("Memory by call site", "at the fullest moment of each stretch", chart("layers", () => layers(track))),
    pair(flameSection("peak", "At the peak", track.flame_at_peak), flameSection("end", "Still held at the end", track.flame_at_end)),
    pair(ledger(track, figures), segmentMap(track, figures.cache)),
    track.functions.length && pair(comparisonSection(track), heat()),
  ];
}

function keyFigures(figures) {
  const known = FIGURES.flatMap((name) => [[`peak ${name}`, figures[`peak_${name}_bytes`]], [`${name} at the end`, figures[`${name}_bytes`]]]);
  const figure = ([name, bytes]) => make("div", {}, make("b", {}, size(bytes)), make("span", { className: "soft" }, name));
  return make("div", { className: "figures" }, known.filter(([, bytes]) => bytes != null).map(figure));
}

async function showDetails() {
  const parent = document.getElementById("details");
  parent.querySelectorAll(".js-plotly-plot").forEach((element) => Plotly.purge(element));
  const picker = make("select", { id: "picker", ariaLabel: "Process and device" }, DATA.tracks.map((track, value) => make("option", { value }, labelOf(track))));
  Object.assign(picker, { value: selected, onchange: () => ((selected = Number(picker.value)), showDetails()) });
  const top = make("section", {}, DATA.tracks.length > 1 ? picker : heading(labelOf(DATA.tracks[selected])), keyFigures(DATA.figures[selected]));
  parent.replaceChildren(...[top, ...details()].filter((element) => element));
  await drawCharts(parent);
  linkTime(document.getElementById("layers"), "timeline");
}

async function show() {
  const [main, isWhole] = [document.querySelector("main"), DATA.kind === "dashboard"];
  const note = `drag to zoom, double-click to reset${DATA.omittedTracks ? `; ${DATA.omittedTracks} smaller ones are left out` : ""}`;
  const hasTimeline = DATA.tracks.length && (isWhole || DATA.kind === "timeline");
  const parts = [header(), isWhole && findings(), hasTimeline && section("Timeline", note, chart("timeline", () => timeline(DATA.tracks)))];
  main.replaceChildren(...parts.filter((part) => part), make("div", { id: "details", className: "stack" }));
  await drawCharts(main);
  linkTime(document.getElementById("timeline"), "layers");
  if (DATA.tracks.length && DATA.kind !== "timeline") await showDetails();
  document.body.dataset.ready = performance.now();
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
show();
