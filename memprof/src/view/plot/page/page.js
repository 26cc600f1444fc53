// Lays the page out.

const CONFIG = { responsive: true, displaylogo: false, modeBarButtonsToRemove: ["select2d", "lasso2d", "autoScale2d"] };
const OPEN_FINDINGS = 4;
let selected = DATA.mainTrack;

const heading = (title, note) => el("h2", { style: `font-size: ${DATA.fontSizes[1] * 1.1}px` }, title, " ", note && el("small", {}, note));
const section = (title, note, ...children) => el("section", {}, heading(title, note), ...children);

/** A placeholder that is drawn once it is on the page, when its width is known. */
function chart(id, draw) {
  const element = el("div", { id, className: "chart" });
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
  const all = DATA.recordings.map((recording) => recording.summary).filter((summary) => summary);
  const [first, hosts] = [all[0], new Set(DATA.recordings.map((recording) => recording.hostname))];
  const parts = [
    hosts.size > 1 ? `${hosts.size} hosts` : first.hostname,
    duration(Math.max(...all.map((summary) => summary.duration_seconds))),
    first.imported_from ?? `level ${first.level}`,
    `${all.reduce((sum, summary) => sum + summary.events, 0).toLocaleString("en")} events`,
    DATA.lostEvents ? `${DATA.lostEvents.toLocaleString("en")} lost` : "none lost",
    first.started_at?.slice(0, 19).replace("T", " ").concat(" UTC"),
  ];
  const title = DATA.recordings.length > 1 ? `${DATA.recordings.length} recordings` : (first.path?.split(/[\\/]/).pop() ?? "live");
  document.title = `memprof: ${title}`;
  return el("header", {}, el("h1", {}, document.title), el("div", { className: "muted" }, parts.filter((part) => part).join(" · ")));
}

// Findings put the names of variables in backticks.
const withNames = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("var", {}, part) : part));

function finding(it) {
  const host = DATA.recordings.length > 1 ? ` of ${DATA.recordings[it.recording].hostname}` : "";
  const name = [it.kind, it.cause].filter((word) => word).join(": ").replaceAll("_", " ");
  const who = `${it.pids.length > 1 ? `${it.pids.length} processes` : `process ${it.pid}`} on ${it.device}${host}`;
  const frames = [it.site, it.user_frame && it.site && frameLabel(it.user_frame) !== frameLabel(it.site) && it.user_frame];
  const code = frames.filter((frame) => frame).map((frame, index) => (index ? "from " : "") + frameLabel(frame) + (frame.source ? `\n    ${frame.source}` : ""));
  return el(
    "section",
    { className: "finding", style: `--accent: var(--${it.severity})` },
    el("h2", {}, el("span", {}, it.severity), name[0].toUpperCase() + name.slice(1), " ", el("small", {}, who)),
    el("p", {}, withNames(it.summary)),
    code.length && el("code", {}, code.join("\n")),
    it.evidence.other_sites?.length && el("p", {}, el("b", {}, "Also allocated at: "), it.evidence.other_sites.join(", ")),
    it.held_by && el("p", { className: "held-by" }, el("b", {}, it.post_mortem ? "Most is held by: " : "Held by: "), el("var", {}, it.held_by)),
    el("p", {}, el("b", {}, "Fix: "), withNames(it.advice)),
  );
}

function findings() {
  const caveats = new Set(DATA.recordings.flatMap(({ summary }) => (summary ? [...summary.caveats, ...summary.notes] : [])));
  const none = el("section", { className: "finding", style: `--accent: var(--${caveats.size ? "muted" : "ok"})` }, el("h2", {}, "No findings"));
  const [first, rest] = [DATA.findings.slice(0, OPEN_FINDINGS), DATA.findings.slice(OPEN_FINDINGS)];
  return el(
    "div",
    { id: "findings", className: "stack" },
    DATA.jobs.filter((notes) => notes.length).map((notes) => el("section", {}, notes.join(" "))),
    first.length ? first.map(finding) : none,
    rest.length && el("details", {}, el("summary", {}, `${rest.length} more`), el("div", { className: "stack" }, rest.map(finding))),
    caveats.size && el("div", { className: "muted" }, [...caveats].join(" ")),
  );
}

/** Each part is a name, its bytes and its color. */
function bar(parts, width = 100) {
  const piece = ([name, bytes, fill]) => el("i", { title: `${name}: ${size(bytes)}`, style: `flex: ${bytes}; background: ${fill}` });
  return el("div", { className: "bar", style: `width: ${width}%` }, parts.map(piece));
}

function barWithLegend(title, parts) {
  const shown = parts.filter(([, bytes]) => bytes > 0);
  const entry = ([name, bytes, fill]) => el("span", {}, el("i", { style: `background: ${fill}` }), `${name} `, el("b", {}, size(bytes)));
  return [el("div", { className: "muted" }, title), bar(shown), el("div", { className: "bar-legend" }, shown.map(entry))];
}

function breakdown(track, device) {
  const gpu = DATA.recordings[track.recording].summary.devices.find((it) => it.device === track.device)?.ledger;
  const own = device.breakdown;
  const whole = gpu && barWithLegend(`${track.device}, ${size(gpu.total_bytes)}`, [
    ...gpu.processes.map((it, index) => [`${it.title} (${it.pid})`, it.used_bytes, color(index + 3)]),
    ["driver and unlisted processes", gpu.driver_reserved_bytes + gpu.rest_bytes, "var(--muted)"],
    ["free", gpu.free_bytes, "var(--free)"],
  ]);
  const inside = own && barWithLegend(`Process ${track.pid}, ${size(device.used_bytes)}`, [
    ["live tensors", own.tensors_bytes, color(0)],
    ["idle cache", own.idle_cache_bytes, color(1)],
    ...own.libraries.map((it, index) => [it.name, it.bytes, color(index + 2)]),
    ["context and unattributed", own.rest_bytes, "var(--muted)"],
  ]);
  return (whole || inside) && section("Memory breakdown", "at the end", whole, inside);
}

function segmentMap(track, cache) {
  const sum = (segment) => segment.blocks.reduce((total, [bytes]) => total + bytes, 0);
  const fill = (site) => (site ? color(Math.max(0, track.layers.findIndex(([name]) => name === site))) : "var(--free)");
  const rows = track.segments.flatMap((segment) => [
    el("span", { className: "muted" }, (segment.stream ? `stream ${segment.stream.toString(16)}, ` : "") + size(sum(segment))),
    bar(segment.blocks.map(([bytes, site]) => [site ?? "free", bytes, fill(site)]), (100 * sum(segment)) / sum(track.segments[0])),
  ]);
  const note = cache && `${size(cache.idle_bytes)} idle; the largest free block is ${size(cache.largest_free_block_bytes)}`;
  return rows.length && section("Segments and free blocks", note, el("div", { className: "map" }, rows));
}

function holders(heap) {
  const largest = Math.max(...heap.holders.map(([bytes]) => bytes));
  const row = ([bytes, path, contents, note]) => el("tr", {},
    el("td", { className: "size" }, size(bytes)),
    el("td", { className: "share" }, bar([[path, bytes, contents ? color(0) : "var(--muted)"]], (100 * bytes) / largest)),
    el("td", {}, el(contents ? "code" : "span", {}, path), note && el("div", { className: "muted" }, note)),
    el("td", { className: "muted" }, contents),
  );
  const table = el("table", { id: "holders" }, heap.holders.map(row));
  return heap.holders.length && section("Variables that hold the memory", heap.occasion, table, heap.caveat && el("p", { className: "muted" }, heap.caveat));
}

function modules(heap) {
  const line = (tag, sizes, label) => el("tr", {}, el(tag, { className: "tree" }, label), sizes.map((text) => el(tag, { className: "size" }, text)));
  const rows = heap.modules.map(([sizes, label]) => line("td", sizes.map((bytes) => bytes && size(bytes)), label));
  const table = el("table", { id: "modules" }, line("th", heap.columns.slice(0, -1), heap.columns.at(-1)), rows);
  return rows.length && section("By module", heap.isAtPeak ? "at the peak" : heap.occasion, el("div", { className: "scroll" }, table));
}

function comparisonSection(track) {
  const options = ["memory_allocated", "peak_memory", "execution_time"].map((value) => el("option", { value }, value.replace("_", " ")));
  const metric = Object.assign(el("select", { ariaLabel: "Metric" }, options), { value: DATA.metric });
  const bars = chart("comparison", () => comparison(track.functions, metric.value));
  metric.onchange = bars.draw;
  return section("Functions and ranges", metric, bars);
}

function details() {
  const [track, device] = [DATA.tracks[selected], DATA.devices[selected]];
  const heat = () => section("Heatmap", "≈ is estimated from the times of allocations", chart("heatmap", () => heatmap(track.functions)));
  if (DATA.kind !== "dashboard") {
    return track.functions.length ? [DATA.kind === "heatmap" ? heat() : comparisonSection(track)] : [];
  }
  const flameSection = (id, title, boxes) => boxes.length && section(title, "click a box to zoom", chart(id, () => flame(boxes)));
  const pair = (...sections) => sections.some((it) => it) && el("div", { className: "pair" }, sections);
  const heap = DATA.heaps[selected];
  return [
    heap && holders(heap),
    heap && modules(heap),
    track.layers.length && section("Memory by call site", "at the peak of each interval", chart("layers", () => layers(track))),
    pair(flameSection("peak", "At the peak", track.flame_at_peak), flameSection("end", "Still held at the end", track.flame_at_end)),
    pair(breakdown(track, device), segmentMap(track, device.cache)),
    track.functions.length && pair(comparisonSection(track), heat()),
  ];
}

function totals(device) {
  const known = SERIES.flatMap((name) => [[`peak ${name}`, device[`peak_${name}_bytes`]], [`${name} at the end`, device[`${name}_bytes`]]]);
  const tile = ([name, bytes]) => el("div", {}, el("b", {}, size(bytes)), el("span", { className: "muted" }, name));
  return el("div", { className: "totals" }, known.filter(([, bytes]) => bytes != null).map(tile));
}

async function showDetails() {
  const parent = document.getElementById("details");
  parent.querySelectorAll(".js-plotly-plot").forEach((element) => Plotly.purge(element));
  const picker = el("select", { id: "picker", ariaLabel: "Process and device" }, DATA.tracks.map((track, value) => el("option", { value }, labelOf(track))));
  Object.assign(picker, { value: selected, onchange: () => ((selected = Number(picker.value)), showDetails()) });
  const top = el("section", {}, DATA.tracks.length > 1 ? picker : heading(labelOf(DATA.tracks[selected])), totals(DATA.devices[selected]));
  parent.replaceChildren(...[top, ...details()].filter((element) => element));
  await drawCharts(parent);
  linkTime(document.getElementById("layers"), "timeline");
}

async function show() {
  const [main, isDashboard] = [document.querySelector("main"), DATA.kind === "dashboard"];
  const note = `drag to zoom, double-click to reset${DATA.omittedTracks ? `; ${DATA.omittedTracks} smaller tracks are omitted` : ""}`;
  const hasTimeline = DATA.tracks.length && (isDashboard || DATA.kind === "timeline");
  const parts = [header(), isDashboard && findings(), hasTimeline && section("Timeline", note, chart("timeline", () => timeline(DATA.tracks)))];
  main.replaceChildren(...parts.filter((part) => part), el("div", { id: "details", className: "stack" }));
  await drawCharts(main);
  linkTime(document.getElementById("timeline"), "layers");
  if (DATA.tracks.length && DATA.kind !== "timeline") await showDetails();
  document.body.dataset.ready = performance.now();
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
show();
