// The charts over time, as Plotly's traces and layouts. Plotly only draws them: `pointer.js` has the mouse.

const FONT_PIXELS = DATA.fontSizes[0] * 1.2;
/** Fixed, so that the charts line up. The left one has room for `2.002 GiB`. */
const MARGIN = {
  l: Math.round(FONT_PIXELS * 6.5),
  r: Math.round(FONT_PIXELS * 3),
  t: 6,
  b: Math.round(FONT_PIXELS * 2),
};
const PANEL_MARGIN = { l: 0, r: 0, t: 2, b: 0 };
const MIN_STEP_PIXELS = 5;
const LAYER_SAMPLES = 1009;
/** Values that differ by less than this share of the highest get an axis that starts above zero. */
const MAX_FLAT_SPAN = 0.3;
/** That hides the lower layers of a stacked chart, which therefore waits longer. */
const MAX_FLAT_SPAN_OF_LAYERS = 0.08;
const MIN_SIZE_SPAN = 0.005;

function baseLayout(height, margin) {
  return {
    height,
    margin,
    font: { family: "system-ui, sans-serif", size: FONT_PIXELS, color: themeColor("text") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
  };
}

/** What one chart's traces are drawn in. Its size axis starts at zero, unless that would flatten the lines. */
class Frame {
  constructor(element, height, margin, [lowest, highest], maxFlatSpan = MAX_FLAT_SPAN) {
    const [width, top] = [element.clientWidth, Math.max(highest, 1)];
    const span = Math.max(top - Math.min(lowest, highest), top * MIN_SIZE_SPAN);
    const bottom = lowest < highest && span < top * maxFlatSpan ? top - 1.15 * span : 0;
    Object.assign(this, {
      width,
      height,
      margin,
      top,
      bottom,
      pixels: width - margin.l - margin.r,
      unit: unitIndex(top / 2),
    });
  }

  /** The bytes at a share of the height of the data. */
  level(share) {
    return this.bottom + share * (this.top - this.bottom);
  }

  /** Each point is a time and bytes, or null for a gap. */
  trace(points, more) {
    const [x, y] = [
      points.map((it) => it && it[0] / NANOS),
      points.map((it) => (it?.[1] == null ? null : it[1] / 1024 ** this.unit)),
    ];
    return { x, y, mode: "lines", ...more };
  }

  layout([below, above], shapes = []) {
    const axis = {
      gridcolor: themeColor("line"),
      zerolinecolor: themeColor("line"),
      tickfont: { color: themeColor("muted") },
      visible: this.margin.l > 0,
    };
    const [levels, range] = [
      (...shares) => shares.map((share) => this.level(share) / 1024 ** this.unit),
      STATE.view.map((time) => time / NANOS),
    ];
    const labelPixels = FONT_PIXELS * 0.65 * (5 + range[1].toFixed(decimalsFor(STATE.view[1] - STATE.view[0])).length);
    return {
      ...baseLayout(this.height, this.margin),
      width: this.width,
      shapes,
      xaxis: {
        ...axis,
        range,
        ...roundTicks(range, Math.min(14, this.pixels / labelPixels), " s"),
        showgrid: false,
        zeroline: false,
        ticks: "outside",
        ticklen: 3,
        tickcolor: themeColor("muted"),
        tickangle: 0,
      },
      yaxis: {
        ...axis,
        range: levels(-below, 1 + above),
        ...roundTicks(levels(0, 1), Math.min(5, this.top), ` ${UNITS[this.unit]} `),
      },
    };
  }
}

/** Ticks at round numbers that divide a range into at most `parts`, all with the same decimals. */
function roundTicks([from, to], parts, suffix) {
  const power = 10 ** Math.floor(Math.log10((to - from) / parts));
  const step = power * ([1, 2, 5].find((factor) => (to - from) / (factor * power) <= parts) ?? 10);
  const first = Math.ceil(Math.max(0, from) / step);
  const tickvals = Array.from(
    { length: Math.floor(to / step + 1e-6) - first + 1 },
    (_, index) => (first + index) * step,
  );
  const decimals = Math.max(0, -Math.floor(Math.log10(step) + 1e-6));
  return { tickvals, ticktext: tickvals.map((value) => value.toFixed(decimals) + suffix) };
}

const rowsInView = (history) =>
  STATE.view[0] > history.end
    ? [0, -1]
    : [history.band(Math.max(0, history.rowAt(STATE.view[0])))[0], history.band(history.rowAt(STATE.view[1]))[1]];
/** The lowest and the highest value in view, of all the series. */
function valuesInView(history, ...series) {
  const values = series
    .flatMap((it) => history.extremes(it, rowsInView(history)).map((row) => history.total(it, row)))
    .filter((bytes) => bytes != null);
  return values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
}

const highestInView = (history) => valuesInView(history, history.main)[1];

/** Steps through each cell at the row that `pick` gives, and leaves it at its last. */
function stepPoints(history, cells, pick) {
  const points = cells.flatMap((cell) => [
    [history.times[cell[0]], pick(cell)],
    [history.times[cell[1]], cell[1]],
  ]);
  if (points.length) points.push([Math.max(points.at(-1)[0], Math.min(history.end, STATE.view[1])), points.at(-1)[1]]);
  const isNew = ([, row], index) => row !== points[index - 1]?.[1] || index === points.length - 1;
  return points.filter(isNew).map(([time, row]) => [clamp(time, ...STATE.view), row]);
}

/** A value lasts until the gap after it begins. */
const withEnds = (points) =>
  points.flatMap((point, index) =>
    point[1] == null && points[index - 1]?.[1] != null ? [[point[0], points[index - 1][1]], point] : [point],
  );

/** A line where one pixel has one value, and a band from the lowest to the highest where it has more. */
function seriesTraces(frame, history, series, fill, isFilled) {
  const cells = history.cells(STATE.view, frame.pixels);
  const value = (row) => (series === 2 && history.isStale[row] ? null : history.total(series, row));
  const [low, high] = [0, 1].map((side) =>
    stepPoints(history, cells, (cell) => history.extremes(series, cell)[side]).map(([time, row]) => [time, value(row)]),
  );
  const line = { shape: "hv", width: 1.3, color: fill };
  // Plotly would fill across a gap with a slope.
  const firstKnown = high.findIndex((point) => point[1] != null);
  const hasGap = high.slice(firstKnown).some((point) => point[1] == null);
  const filled = (to, alpha) => !hasGap && { fill: to, fillcolor: translucent(fill, alpha) };
  return [
    frame.trace(withEnds(low), { line, ...(isFilled && filled("tozeroy", 0.16)) }),
    frame.trace(withEnds(high), { name: SERIES[series], line, ...filled("tonexty", 0.55) }),
  ];
}

/** The marks that are at least `pixels` apart. */
function spaced(frame, marks, pixels) {
  let last = -Infinity;
  return marks.filter(
    ([, time]) => time - last >= (pixels * (STATE.view[1] - STATE.view[0])) / frame.pixels && ((last = time), true),
  );
}

/** A tick at the start of each step and, where there is room, a line and its number. */
function stepTraces(frame, history, isLabelled) {
  const starts = history.turnStarts.filter(([number, time]) => inView(time) && number <= history.last_turn);
  const lines = (name, marks, low, high, alpha) =>
    frame.trace(
      marks.flatMap(([, time]) => [[time, frame.level(low)], [time, frame.level(high)], null]),
      { name, line: { width: 1, color: translucent(themeColor("muted"), alpha) } },
    );
  if (!isLabelled) return [lines("steps", spaced(frame, starts, MIN_STEP_PIXELS), -0.12, -0.03, 0.8)];
  const labelPixels = FONT_PIXELS * 0.66 * (` ${history.turn} ${starts.at(-1)?.[0]} `.length + 1);
  const fits = ([, time]) => ((STATE.view[1] - time) / (STATE.view[1] - STATE.view[0])) * frame.pixels > labelPixels;
  const labelled = spaced(frame, starts, labelPixels).filter(fits);
  const text = {
    mode: "text",
    text: labelled.map(([number]) => ` ${history.turn} ${number}`),
    textposition: "middle right",
    textfont: { color: themeColor("muted"), size: FONT_PIXELS * 0.92 },
  };
  return [
    lines("steps", spaced(frame, starts, MIN_STEP_PIXELS), 1.07, 1.1, 0.8),
    lines("", labelled, 0, 1.19, 0.25),
    frame.trace(
      labelled.map(([, time]) => [time, frame.level(1.15)]),
      text,
    ),
  ];
}

function failureTraces(frame, track) {
  const times = failuresOf(track).filter(inView);
  const fill = themeColor("critical");
  return [
    frame.trace(
      times.flatMap((time) => [[time, 0], [time, frame.level(1.02)], null]),
      { line: { width: 1.5, color: fill } },
    ),
    frame.trace(
      times.map((time) => [time, frame.level(1.02)]),
      { name: "out of memory", mode: "markers", marker: { symbol: "x", size: 10, color: fill } },
    ),
  ];
}

const alertsOf = (track) => track.alerts.map(([seconds, message]) => [track.history.timeOf(seconds), message]);
const rangesInView = (history) =>
  history.ranges.filter(([, began, ended]) => began <= STATE.view[1] && ended >= STATE.view[0]);

function summaryShapes(history) {
  const shape = ([from, to]) => ({
    type: "rect",
    yref: "paper",
    x0: from / NANOS,
    x1: to / NANOS,
    y0: 0,
    y1: 1,
    fillcolor: themeColor("summary"),
    line: { width: 0 },
    layer: "below",
  });
  return history.summarized(STATE.view).map(shape);
}

const shownSeries = (history) =>
  [0, 1, 2].filter((series) => !STATE.hidden.includes(series) && history.totals[series].some((bytes) => bytes >= 0));

/** A capacity far above the data would only flatten the lines. */
function shownCapacity(track) {
  const [lowest, highest] = valuesInView(track.history, ...shownSeries(track.history));
  return track.capacity && (track.capacity - highest <= (highest - lowest) / 2 || failuresOf(track).some(inView))
    ? track.capacity
    : null;
}

function timelineChart(element, track) {
  const [{ history }, capacity] = [track, shownCapacity(track)];
  const series = shownSeries(history);
  const [lowest, highest] = valuesInView(history, ...series);
  const frame = new Frame(element, DATA.kind === "timeline" ? DATA.height : 250, MARGIN, [
    lowest,
    Math.max(capacity, highest),
  ]);
  const alerts = alertsOf(track).map(([time]) => [time, frame.level(1.02)]);
  const ranges = rangesInView(history).flatMap(([, began, ended]) => [
    [began, frame.level(-0.035)],
    [ended, frame.level(-0.035)],
    null,
  ]);
  const traces = [
    ...stepTraces(frame, history, true),
    frame.trace(capacity ? STATE.view.map((time) => [time, capacity]) : [], {
      line: { dash: "dot", width: 1, color: themeColor("muted") },
    }),
    ...series.toReversed().flatMap((it) => seriesTraces(frame, history, it, seriesColor(it), it === history.main)),
    frame.trace(ranges, { line: { width: 5, color: translucent(themeColor("muted"), 0.5) } }),
    frame.trace(alerts, {
      mode: "markers",
      marker: { symbol: "triangle-down", size: 9, color: themeColor("warning") },
    }),
    ...failureTraces(frame, track),
  ];
  return [traces, frame.layout([history.ranges.length ? 0.06 : 0, history.turn ? 0.2 : 0.07], summaryShapes(history))];
}

function overlayChart(element) {
  const frame = new Frame(element, DATA.height, MARGIN, [
    0,
    Math.max(...DATA.tracks.map(({ history }) => highestInView(history))),
  ]);
  const traces = DATA.tracks.flatMap((track, index) => [
    ...seriesTraces(frame, track.history, track.history.main, color(index), false),
    ...failureTraces(frame, track),
  ]);
  return [traces, frame.layout([0, 0.07])];
}

/** `top` is shared, so that the ranks can be compared by eye. */
function panelChart(element, track, top) {
  const [{ history }, frame] = [track, new Frame(element, 78, PANEL_MARGIN, [0, top])];
  const traces = [
    ...stepTraces(frame, history, false),
    ...seriesTraces(frame, history, history.main, seriesColor(history.main), true),
    ...failureTraces(frame, track),
  ];
  return [traces, frame.layout([history.turn ? 0.12 : 0.02, 0.12])];
}

/** Each layer's name, color and bytes at a row, from the bottom up. The steadiest are lowest. */
function layersOf(history) {
  const columns = history.layerBytes();
  const fullness = (column) => {
    const samples = Array.from(
      { length: LAYER_SAMPLES },
      (_, index) => column[Math.floor((index * column.length) / LAYER_SAMPLES)],
    );
    return sum(samples) / (Math.max(...samples) || 1);
  };
  history.layerOrder ??= history.layers
    .map((_, index) => [fullness(columns[index]), index])
    .sort((a, b) => b[0] - a[0])
    .map((it) => it[1]);
  const untraced = (row) =>
    history.flags[row] & IS_SPIKE ? 0 : Math.max(0, history.totals[0][row] - sum(columns, (column) => column[row]));
  return [
    { name: "no traced allocation", fill: themeColor("free"), at: untraced },
    ...history.layerOrder.map((index) => ({
      name: history.layers[index],
      fill: siteColor(history.layers[index]),
      at: (row) => columns[index][row],
    })),
    { name: "other sites", fill: themeColor("other"), at: (row) => columns[OTHER_LAYER][row] },
  ];
}

/** Also returns the layers that have something in view, and where the axis starts. */
function layersChart(element, track) {
  const { history } = track;
  const cells = history.cells(STATE.view, element.clientWidth - MARGIN.l - MARGIN.r);
  const points = stepPoints(history, cells, (cell) => Math.max(cell[0], history.extremes(0, cell)[1]));
  const layers = layersOf(history).filter((layer) => points.some(([, row]) => layer.at(row) > 0));
  const heights = points.map(() => 0);
  const outlines = layers.map((layer) => points.map(([time, row], index) => [time, (heights[index] += layer.at(row))]));
  const frame = new Frame(
    element,
    210,
    MARGIN,
    [Math.min(...heights), Math.max(0, ...heights)],
    MAX_FLAT_SPAN_OF_LAYERS,
  );
  // Each layer is filled down to zero and covered by those below it, so a spike with no width shows by its edge.
  const area = ({ name, fill }, index) =>
    frame.trace(outlines[index], {
      name: escapeLabel(name),
      fill: "tozeroy",
      fillcolor: fill,
      line: { shape: "hv", width: 0.7, color: fill },
    });
  return [
    [...layers.map(area).reverse(), ...failureTraces(frame, track)],
    frame.layout([0, 0.07], summaryShapes(history)),
    { layers, bottom: frame.bottom },
  ];
}
