// The mouse and the keyboard on a chart over time: hover, click a moment, drag to zoom.

const CHART_KEYS = "Drag to zoom, double-click to reset. Keys: ← → next change, + − zoom, Shift+← → pan, 0 reset.";
const MIN_DRAG_PIXELS = 5;
const SNAP_PIXELS = 6;

/** What a pointer at `time` stands for: an OOM near it, or the highest row under it. */
function pointedAt(track, time, pixel) {
  const { history } = track;
  const failure = largest(
    failuresOf(track).filter((it) => Math.abs(it - time) <= SNAP_PIXELS * pixel),
    (it) => -Math.abs(it - time),
  );
  if (failure != null) return { row: history.rowAt(failure), time: failure, isFailure: true };
  const rows = [history.rowAt(time - pixel), history.rowAt(time + pixel)];
  if (rows[1] < 0 || time - pixel > history.end) return null;
  const row = Math.max(
    history.extremes(history.main, rows, (it) => !(history.flags[it] & IS_SPIKE))[1],
    history.rowAt(history.times[Math.max(0, rows[0])]),
  );
  // A state may have begun long before the pointer, so its nearest time is taken.
  const until = history.flags[row] & HOLDS ? (history.times[row + 1] ?? history.end + 1) - 1 : history.times[row];
  return { row, rows, time: clamp(Math.round(time), history.times[row], until) };
}

/** As in `6.1234 s, step 12`. */
function momentName(history, { row, time }, decimals = decimalsFor(STATE.view[1] - STATE.view[0])) {
  const number = history.turn && row >= 0 ? history.turns[row] : null;
  const turn =
    number > history.last_turn
      ? `, after the last ${history.turn}`
      : number
        ? `, ${history.turn} ${number}`
        : number === 0 && ", setup";
  return `${(time / NANOS).toFixed(decimals)} s${turn || ""}`;
}

/** `rowsOf` gives the tooltip's rows for one row of the history. */
function describePoint(track, time, pixel, rowsOf) {
  const [{ history }, point] = [track, pointedAt(track, time, pixel)];
  if (!point) return tooltipBody(momentName(history, { row: -1, time }), [], "Nothing was recorded at this time.");
  const near = point.rows ? [history.band(Math.max(0, point.rows[0]))[0], history.band(point.rows[1])[1]] : [0, -1];
  const [low, high] = history.extremes(history.main, near).map((row) => size(history.total(history.main, row)));
  return tooltipBody(
    `${point.isFailure ? "Out of memory at " : ""}${momentName(history, point)}`,
    rowsOf(point.row),
    point.isFailure && failureText(track, point.time),
    low !== high && `${capitalized(SERIES[history.main])} moves between ${low} and ${high} here.`,
    !point.isFailure && !history.isExact(time) && "The page has only a summary here.",
    history.ranges
      .filter(([, began, ended]) => began <= point.time && point.time <= ended)
      .map(([name, began, ended]) => `In ${name} (${duration((ended - began) / NANOS)})`)
      .slice(-3),
    alertsOf(track)
      .filter(([at]) => Math.abs(at - time) <= SNAP_PIXELS * pixel)
      .map(([, message]) => `Alert: ${message}`)
      .slice(0, 3),
  );
}

const seriesName = (history, series, row) =>
  series === 2 && history.isStale[row] ? "used, when last sampled" : SERIES[series];

/** As in `A request for 2.0 GiB failed at train.py:7 in main.` */
function failureText(track, time) {
  const [, bytes, site] = track.requests.find(([seconds]) => track.history.timeOf(seconds) === time) ?? [];
  return (
    (bytes || site) && `A request${bytes ? ` for ${size(bytes)}` : ""} failed${site ? ` at ${shortSite(site)}` : ""}.`
  );
}

function totalsRows({ history, capacity, device }, row) {
  const known = SERIES.map((_, series) => [
    seriesColor(series),
    seriesName(history, series, row),
    history.total(series, row),
  ]).filter((it) => it[2] != null);
  return [
    ...known.map(([fill, name, bytes]) => [fill, name, size(bytes)]),
    ...(capacity ? [[null, `total of ${device}`, size(capacity)]] : []),
  ];
}

function layerRows(history, row) {
  const held = layersOf(history)
    .toReversed()
    .filter((layer) => layer.at(row) > 0);
  return [
    ...held.map((layer) => [layer.fill, shortSite(layer.name), size(layer.at(row))]),
    [null, "total allocated", size(sum(held, (layer) => layer.at(row)))],
  ];
}

function onChartKey(event) {
  const [from, to] = STATE.view;
  const center = STATE.moment && inView(STATE.moment.time) ? STATE.moment.time : (from + to) / 2;
  const zoom = (factor) => zoomTo([center - (center - from) * factor, center + (to - center) * factor]);
  const move = (direction) =>
    event.shiftKey ? zoomTo(STATE.view.map((time) => time + (direction * (to - from)) / 4)) : stepMoment(direction);
  const act = {
    ArrowLeft: () => move(-1),
    ArrowRight: () => move(1),
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
    0: () => update({ view: wholeRun() }),
  }[event.key];
  if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  act();
}

/**
 * A chart that follows the view. `draw` gives its traces and layout, `describe` the tooltip at a time, and
 * `pick` acts on a click. The last two also get the time that one pixel covers.
 */
function timeChart({ id = "", label, margin = MARGIN, needs, draw, describe, pick }) {
  const [plot, marker, cursor, brush] = ["plot", "marker", "cursor", "brush"].map((className) =>
    el("div", { className }),
  );
  const area = el(
    "div",
    { className: "area", style: `inset: ${margin.t}px ${margin.r}px ${margin.b}px ${margin.l}px` },
    brush,
    marker,
    cursor,
  );
  const chart = el(
    "div",
    { id, className: "chart", tabIndex: 0, role: "group", ariaLabel: label, onkeydown: onChartKey },
    plot,
    area,
  );
  const share = (event) => clamp((event.clientX - area.getBoundingClientRect().left) / area.clientWidth, 0, 1);
  const timeAt = (part) => STATE.view[0] + part * (STATE.view[1] - STATE.view[0]);
  const pixel = () => (STATE.view[1] - STATE.view[0]) / area.clientWidth;
  let [start, beforeClick] = [null, null];
  const isDragged = (event) => start != null && Math.abs(share(event) - start) * area.clientWidth >= MIN_DRAG_PIXELS;
  const endDrag = () => ((start = null), (brush.style.width = 0));

  chart.onpointerdown = (event) => {
    if (event.button !== 0) return;
    start = share(event);
    chart.setPointerCapture(event.pointerId);
  };
  chart.onpointermove = (event) => {
    cursor.style.left = `${100 * share(event)}%`;
    if (start != null)
      Object.assign(brush.style, {
        left: `${100 * Math.min(start, share(event))}%`,
        width: `${100 * Math.abs(share(event) - start)}%`,
      });
  };
  chart.onpointercancel = endDrag;
  chart.onclick = (event) => {
    if (isDragged(event)) zoomTo([start, share(event)].sort((a, b) => a - b).map(timeAt));
    else if (event.detail === 1) {
      beforeClick = { track: STATE.track, moment: STATE.moment };
      pick?.(timeAt(share(event)), pixel());
    }
    endDrag();
  };
  // The first click of the two was not meant to choose a moment.
  chart.ondblclick = () =>
    update({ view: wholeRun(), moment: beforeClick?.track === STATE.track ? beforeClick.moment : STATE.moment });
  withTooltip(chart, (event) => !isDragged(event) && describe(timeAt(share(event)), pixel()));

  follow(chart, ["view", "looks", ...needs], () => {
    if (!chart.offsetParent) return;
    const [traces, layout] = draw(plot);
    return Plotly.react(
      plot,
      traces.filter((trace) => trace.x.length),
      layout,
      { staticPlot: true },
    );
  });
  return follow(chart, ["view", "moment"], () => {
    marker.hidden = DATA.kind !== "dashboard" || !STATE.moment || !inView(STATE.moment.time);
    if (!marker.hidden)
      marker.style.left = `${(100 * (STATE.moment.time - STATE.view[0])) / (STATE.view[1] - STATE.view[0])}%`;
  });
}

function pickMoment(time, pixel) {
  const [history, point] = [chosenHistory(), pointedAt(chosenTrack(), time, pixel)];
  update({
    moment:
      point && history.isMoment(point.row)
        ? { row: point.row, time: point.time }
        : history.momentNear(Math.round(time)),
  });
}
