// The charts. Each function returns Plotly's traces and layout.

const SERIES = ["allocated", "reserved", "used"];

function baseLayout(height, margin = {}) {
  return {
    height,
    margin: { l: 56, r: 12, t: 28, b: 36, ...margin },
    font: { family: "system-ui, sans-serif", size: DATA.fontSizes[0] * 1.2, color: themeColor("text") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    modebar: { bgcolor: "rgba(0,0,0,0)", color: themeColor("muted"), activecolor: themeColor("text") },
    hoverlabel: { bgcolor: themeColor("surface"), bordercolor: themeColor("line"), font: { color: themeColor("text") }, namelength: -1 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  };
}

const axis = (more) => ({ gridcolor: themeColor("line"), zerolinecolor: themeColor("line"), automargin: true, ...more });
const timeAxis = (more) => axis({ ticksuffix: " s", hoverformat: ".3f", range: activeSpan(), ...more });
const sizeAxis = (unit, more) => axis({ ticksuffix: ` ${UNITS[unit]} `, rangemode: "tozero", ...more });
const offsetOf = (track) => DATA.recordings[track.recording].offset;

/** A job can spend most of a short run importing, before it has anything on a device. */
function activeSpan() {
  let [first, last] = [Infinity, 0];
  for (const track of DATA.tracks) {
    const times = track.points.filter((point) => SERIES.some((name) => point[`${name}_bytes`])).map((point) => point.seconds).concat(track.failures);
    [first, last] = [Math.min(first, offsetOf(track) + Math.min(...times)), Math.max(last, offsetOf(track) + Math.max(...times))];
  }
  const margin = (last - first) * 0.02;
  return margin > 0 ? [first - margin, last + margin] : undefined;
}

function curve(track, name, values, unit, index, more) {
  return {
    name,
    x: track.points.map((point) => point.seconds + offsetOf(track)),
    y: values.map((bytes) => (bytes == null ? null : bytes / 1024 ** unit)),
    text: values.map(size),
    hovertemplate: "%{text}",
    mode: "lines",
    line: { shape: "hv", width: 1.8, color: color(index) },
    ...more,
  };
}

function marks(name, times, texts, height, marker) {
  const y = times.map(() => height);
  return times.length ? [{ name, x: times, y, text: texts, hovertemplate: "%{text}<extra></extra>", mode: "markers", marker }] : [];
}

/** Steps, ranges, alerts, OOMs and the capacity. */
function annotations(track, top, unit, isDetailed) {
  const [at, recording] = [(seconds) => seconds + offsetOf(track), DATA.recordings[track.recording].summary];
  const alerts = recording.alerts.filter((it) => it.device === track.device && !["cleared", "out_of_memory"].includes(it.kind));
  const traces = [
    ...marks("alert", alerts.map((it) => at(it.seconds)), alerts.map((it) => escapeLabel(it.message)), top * 1.05, { symbol: "triangle-down", size: 10, color: themeColor("warning") }),
    ...marks("out of memory", track.failures.map(at), track.failures.map(() => "out of memory"), top * 1.05, { symbol: "x", size: 11, color: themeColor("critical") }),
  ];
  if (track.capacity && track.capacity / 1024 ** unit <= top) {
    const [x, y] = [[track.points[0], track.points.at(-1)].map((point) => at(point.seconds)), track.capacity / 1024 ** unit];
    traces.push({ name: "capacity", x, y: [y, y], mode: "lines", hoverinfo: "skip", line: { dash: "dot", width: 1, color: themeColor("muted") } });
  }
  if (!isDetailed) return traces;
  const steps = track.steps;
  traces.push(...marks("step", steps.map((it) => at(it[1])), steps.map((it) => `step ${it[0]}`), -top * 0.03, { symbol: "line-ns-open", size: 6, color: themeColor("muted") }));
  if (track.ranges.length) {
    const x = track.ranges.flatMap(([, began, ended]) => [at(began), at(ended), null]);
    const text = track.ranges.flatMap(([name, began, ended]) => Array(3).fill(`${escapeLabel(name)}, ${duration(ended - began)}`));
    traces.push({ name: "range", x, y: x.map(() => -top * 0.07), text, hovertemplate: "%{text}<extra></extra>", mode: "lines", line: { width: 6, color: color(3) } });
  }
  return traces;
}

function topOf(tracks) {
  const highest = Math.max(1, ...tracks.flatMap((track) => track.points.map((point) => Math.max(...SERIES.map((name) => point[`${name}_bytes`] ?? 0)))));
  const capacity = tracks[0].capacity ?? 0;
  // A capacity far above the data would only flatten the lines.
  return capacity <= 2 * highest || tracks.some((track) => track.failures.length) ? Math.max(capacity, highest) : highest;
}

function overlay(tracks) {
  const unit = unitIndex(topOf(tracks) / 2);
  const values = (track) => track.points.map((point) => point.allocated_bytes ?? point.used_bytes);
  const traces = tracks.map((track, index) => curve(track, escapeLabel(labelOf(track), 60), values(track), unit, index));
  return [traces, { ...baseLayout(420), hovermode: "x unified", xaxis: timeAxis(), yaxis: sizeAxis(unit) }];
}

/** One panel for each track. All share the time axis, and all GPUs share one scale. */
function timeline(tracks) {
  if (DATA.overlay) return overlay(tracks);
  const columns = tracks.length > 9 ? 4 : tracks.length > 3 ? 2 : 1;
  const rows = Math.ceil(tracks.length / columns);
  const height = rows === 1 ? (DATA.kind === "timeline" ? DATA.height : 340) : 60 + rows * (columns === 1 ? 210 : 150);
  const layout = { ...baseLayout(height, { t: rows === 1 ? 28 : 56 }), hovermode: "x unified", annotations: [] };
  layout.legend.y += rows === 1 ? 0 : 24 / height;
  const [traces, named, gap] = [[], new Set(), 34 / height];
  tracks.forEach((track, index) => {
    const [id, row, column] = [index ? index + 1 : "", Math.floor(index / columns), index % columns];
    const bytes = topOf(track.device === "cpu" ? [track] : tracks.filter((other) => other.device !== "cpu"));
    const unit = unitIndex(bytes / 2);
    const top = bytes / 1024 ** unit;
    const curves = SERIES.map((name, number) => {
      const fill = number === 0 ? { fill: "tozeroy", fillcolor: `${color(0)}40` } : {};
      return curve(track, name, track.points.map((point) => point[`${name}_bytes`]), unit, number, fill);
    });
    for (const trace of [...curves.filter((it) => it.y.some((value) => value != null)), ...annotations(track, top, unit, columns === 1)]) {
      traces.push({ ...trace, xaxis: `x${id}`, yaxis: `y${id}`, legendgroup: trace.name, showlegend: !named.has(trace.name) });
      named.add(trace.name);
    }
    const across = [column / columns + (column ? 0.045 : 0), (column + 1) / columns];
    const down = [1 - ((row + 1) * (1 + gap)) / rows + gap, 1 - (row * (1 + gap)) / rows].map((it) => Math.max(0, it));
    layout[`xaxis${id}`] = timeAxis({ domain: across, anchor: `y${id}`, showticklabels: index + columns >= tracks.length, ...(index ? { matches: "x" } : {}) });
    layout[`yaxis${id}`] = sizeAxis(unit, { domain: down, anchor: `x${id}`, range: [columns === 1 ? -top * 0.1 : 0, top * 1.12], automargin: false });
    if (tracks.length > 1) {
      const text = `<b>${escapeLabel(labelOf(track), 130 / columns)}</b>`;
      layout.annotations.push({ text, xref: "paper", yref: "paper", x: across[0], y: down[1], xanchor: "left", yanchor: "bottom", showarrow: false });
    }
  });
  layout.margin.l = 70;
  return [traces, layout];
}

function layers(track) {
  const unit = unitIndex(track.peak / 2);
  const traces = track.layers.map(([name, values], index) => ({
    name: escapeLabel(name, 48),
    x: track.layer_seconds.map((seconds) => seconds + offsetOf(track)),
    y: values.map((bytes) => bytes / 1024 ** unit),
    text: values.map(size),
    hovertemplate: "%{text}",
    stackgroup: "sites",
    fillcolor: color(index),
    // A spike with no width still shows by its edge.
    line: { shape: "hv", width: 0.7, color: color(index) },
  }));
  const legend = { orientation: "v", x: 1.01, y: 1, traceorder: "reversed" };
  return [traces, { ...baseLayout(320, { t: 8, l: 70 }), hovermode: "x unified", showlegend: true, legend, xaxis: timeAxis(), yaxis: sizeAxis(unit) }];
}

function flame(boxes) {
  const depth = (box) => (box.parent == null ? 1 : 1 + depth(boxes[box.parent]));
  const trace = {
    type: "icicle",
    ids: boxes.map((_, index) => `box${index}`),
    parents: boxes.map((box) => (box.parent == null ? "" : `box${box.parent}`)),
    labels: boxes.map((box) => escapeLabel(box.name)),
    values: boxes.map((box) => box.bytes),
    text: boxes.map((box) => size(box.bytes)),
    branchvalues: "total",
    tiling: { orientation: "v", flip: "y", pad: 1 },
    marker: { colors: boxes.map((box) => (box.parent == null ? themeColor("free") : color(box.is_users ? 0 : 1))), line: { width: 0 } },
    leaf: { opacity: 1 },
    texttemplate: "%{label}<br>%{text}",
    hovertemplate: "%{label}<br>%{text}<extra></extra>",
    pathbar: { visible: false },
  };
  const layout = baseLayout(Math.min(640, 46 * Math.max(...boxes.map(depth))), { l: 0, r: 0, t: 0, b: 0 });
  return [[trace], { ...layout, uniformtext: { minsize: 10, mode: "hide" } }];
}

const timeOf = (row) => (row.calls == null ? "≈ " : "") + duration(row.seconds);
const nameAxis = (rows) => axis({ tickvals: rows.map((_, index) => index), ticktext: rows.map((row) => `${escapeLabel(row.name, 36)} `), autorange: "reversed", showgrid: false, zeroline: false });

function comparison(functions, metric) {
  const key = { memory_allocated: "allocated_bytes", execution_time: "seconds", peak_memory: "peak_bytes" }[metric];
  const rows = [...functions].sort((a, b) => b[key] - a[key]);
  const trace = {
    type: "bar",
    orientation: "h",
    x: rows.map((row) => row[key]),
    text: rows.map((row) => (key === "seconds" ? timeOf(row) : size(row[key]))),
    customdata: rows.map((row) => escapeLabel(row.name)),
    hovertemplate: "%{customdata}<br>%{text}<extra></extra>",
    textposition: "outside",
    marker: { color: color(0) },
  };
  const xaxis = { visible: false, range: [0, rows[0][key] * 1.25 || 1] };
  return [[trace], { ...baseLayout(40 + 30 * rows.length, { t: 8, b: 8 }), xaxis, yaxis: nameAxis(rows) }];
}

/** Each column is shaded by its own largest value. */
function heatmap(rows) {
  const keys = ["seconds", "allocated_bytes", "freed_bytes", "peak_bytes"];
  const largest = keys.map((key) => Math.max(...rows.map((row) => row[key])) || 1);
  const trace = {
    type: "heatmap",
    x: ["Time", "Allocated", "Freed", "Peak"],
    z: rows.map((row) => keys.map((key, column) => row[key] / largest[column])),
    text: rows.map((row) => keys.map((key) => (key === "seconds" ? timeOf(row) : size(row[key])))),
    texttemplate: "%{text}",
    textfont: { size: DATA.fontSizes[0] * 1.2 },
    hoverinfo: "text",
    colorscale: DATA.heat.map((fill, index) => [index / 10, fill]),
    zmin: 0,
    zmax: 1,
    showscale: false,
    xgap: 2,
    ygap: 2,
  };
  const xaxis = axis({ side: "top", showgrid: false, tickfont: { size: DATA.fontSizes[2] * 1.1 } });
  return [[trace], { ...baseLayout(44 + 30 * rows.length, { b: 4 }), xaxis, yaxis: nameAxis(rows) }];
}
