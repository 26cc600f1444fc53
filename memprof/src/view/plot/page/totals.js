// The figures that cover the whole run: the device's breakdown, and the functions and ranges.

const METRICS = { memory_allocated: "allocated_bytes", peak_memory: "peak_bytes", execution_time: "seconds" };

function barWithLegend(title, parts) {
  const entries = parts
    .filter(([, bytes]) => bytes > 0)
    .map(([name, bytes, fill]) => legendEntry(fill, [`${name} `, bytesText(bytes, "b")]));
  return el("div", {}, el("h3", {}, title), stackedBar(title, parts), el("div", { className: "legend" }, entries));
}

function breakdownSection() {
  return part("section", { id: "breakdown" }, ["track", "looks"], () => {
    const { gpu, summary, device, pid } = chosenTrack();
    const own = summary?.breakdown;
    const whole =
      gpu &&
      barWithLegend(`${device}, ${size(gpu.total_bytes)}`, [
        ...gpu.processes.map((it, index) => [
          it.pid ? `${it.title} (${it.pid})` : "the job",
          it.used_bytes,
          it.pid === pid ? seriesColor(2) : color(index + 3),
        ]),
        ["driver and unlisted processes", gpu.driver_reserved_bytes + gpu.rest_bytes, "var(--other)"],
        ["free", gpu.free_bytes, "var(--free)"],
      ]);
    const inside =
      own &&
      barWithLegend(`${pid ? `Process ${pid}` : "The job"}, ${size(summary.used_bytes)}`, [
        ["live tensors", own.tensors_bytes, seriesColor(0)],
        ["idle cache", own.idle_cache_bytes, seriesColor(1)],
        ...own.libraries.map((it, index) => [it.name, it.bytes, color(index + 3)]),
        ["context and unattributed", own.rest_bytes, "var(--other)"],
      ]);
    return (
      (whole || inside) && [
        heading("Memory breakdown", muted("at the end")),
        el("div", { className: "pair" }, whole, inside),
      ]
    );
  });
}

const timeOf = (row) => (row.calls == null ? "≈ " : "") + duration(row.seconds);
const valueOf = (row, key) => (key === "seconds" ? timeOf(row) : size(row[key]));

/** A name keeps its end, which has the function, in at most `share` of the width. */
function nameAxis(rows, element, share) {
  const maxChars = Math.floor((element.clientWidth * share) / (FONT_PIXELS * 0.6));
  const names = rows.map((row) =>
    escapeLabel(row.name.length > maxChars ? withoutDirectory(row.name) : row.name, maxChars),
  );
  return {
    tickvals: [...rows.keys()],
    ticktext: names.map((name) => `${name} `),
    range: [rows.length - 0.5, -0.5],
    showgrid: false,
    zeroline: false,
    automargin: true,
  };
}

const byMetric = () => chosenTrack().functions.toSorted((a, b) => b[METRICS[STATE.metric]] - a[METRICS[STATE.metric]]);
const ROW_PIXELS = Math.round(FONT_PIXELS * 2.3);
const ROW_MARGIN = { l: 8, r: 8, t: ROW_PIXELS, b: 0 };

function comparisonChart(element) {
  const [rows, key] = [byMetric(), METRICS[STATE.metric]];
  const trace = {
    type: "bar",
    orientation: "h",
    x: rows.map((row) => row[key]),
    text: rows.map((row) => valueOf(row, key)),
    textposition: "outside",
    constraintext: "none",
    marker: { color: seriesColor(0) },
  };
  const room = 1 - (7 * FONT_PIXELS) / (element.clientWidth * 0.5);
  return [
    [trace],
    {
      xaxis: { visible: false, range: [0, rows[0][key] / Math.max(room, 0.3) || 1] },
      yaxis: nameAxis(rows, element, 0.48),
    },
  ];
}

/** Each column is shaded by its own largest value. */
function heatmapChart(element) {
  const [rows, keys] = [byMetric(), ["seconds", "allocated_bytes", "freed_bytes", "peak_bytes"]];
  const highest = keys.map((key) => Math.max(...rows.map((row) => row[key])) || 1);
  const trace = {
    type: "heatmap",
    x: ["Time", "Allocated", "Freed", "Peak"],
    z: rows.map((row) => keys.map((key, column) => row[key] / highest[column])),
    text: rows.map((row) => keys.map((key) => valueOf(row, key))),
    texttemplate: "%{text}",
    textfont: { size: FONT_PIXELS },
    colorscale: DATA.heat.map((fill, index) => [index / 10, fill]),
    zmin: 0,
    zmax: 1,
    showscale: false,
    xgap: 2,
    ygap: 2,
  };
  const xaxis = { side: "top", showgrid: false, ticks: "", tickangle: 0, tickfont: { size: DATA.fontSizes[2] * 1.1 } };
  return [[trace], { xaxis, yaxis: { ...nameAxis(rows, element, 0.48), ticks: "" } }];
}

function functionTooltip(event) {
  const row =
    byMetric()[
      Math.max(
        0,
        Math.floor((event.clientY - event.currentTarget.getBoundingClientRect().top - ROW_MARGIN.t) / ROW_PIXELS),
      )
    ];
  const figures =
    row &&
    [
      ["time", timeOf(row)],
      ["peak", size(row.peak_bytes)],
      ["freed", row.freed_bytes > 0 && size(row.freed_bytes)],
    ].filter((it) => it[1]);
  return (
    row &&
    tooltipBody(row.name, [
      ...figures.map((it) => ["transparent", ...it]),
      [null, "total allocated", size(row.allocated_bytes)],
    ])
  );
}

function functionChart(id, draw) {
  const element = withTooltip(el("div", { id }), functionTooltip);
  return follow(element, ["track", "metric", "looks"], () => {
    if (!element.offsetParent) return;
    const [traces, layout] = draw(element);
    return Plotly.react(
      element,
      traces,
      { ...baseLayout(ROW_PIXELS * (1 + byMetric().length), ROW_MARGIN), width: element.clientWidth, ...layout },
      { staticPlot: true },
    );
  });
}

function functionsSection() {
  const options = Object.keys(METRICS).map((value) => el("option", { value }, `by ${value.replace("_", " ")}`));
  const metric = el(
    "select",
    { id: "metric", ariaLabel: "Metric", onchange: () => update({ metric: metric.value }) },
    options,
  );
  metric.value = STATE.metric;
  const picker = DATA.kind !== "dashboard" && DATA.tracks.length > 1 && trackPicker();
  const section = el(
    "section",
    { id: "functions" },
    heading(
      "Functions and ranges",
      picker,
      metric,
      muted("Over the whole run. ≈ is estimated from the times of allocations."),
    ),
  );
  const charts = el("div", { className: "pair" });
  follow(section, ["track"], () => {
    charts.hidden = !chosenTrack().functions.length;
    section.hidden = charts.hidden && !picker;
  });
  const kinds = Object.entries({ comparison: comparisonChart, heatmap: heatmapChart }).filter(([kind]) =>
    [kind, "dashboard"].includes(DATA.kind),
  );
  charts.append(...kinds.map(([kind, draw]) => functionChart(kind, draw)));
  section.append(charts);
  return section;
}
