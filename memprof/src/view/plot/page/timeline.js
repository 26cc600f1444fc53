// The sections over time: a panel for each rank, and the chosen track's totals and call sites.

/** All GPUs share a scale, and each host has its own. */
function panelTop(track) {
  const peers = track.device === "cpu" ? [track] : DATA.tracks.filter((other) => other.device !== "cpu");
  return Math.max(...peers.map((peer) => peer.highestInView));
}

function panel(track, index) {
  const { history } = track;
  const worst = DATA.findings.find((it) => it.track === index && it.severity !== "info");
  const chart = timeChart({
    label: track.label,
    margin: PANEL_MARGIN,
    needs: [],
    draw: (plot) => panelChart(plot, track, panelTop(track)),
    describe: (time, pixel) => describePoint(track, time, pixel, (row) => totalsRows(track, row)),
    pick: () => chooseTrack(index),
  });
  chart.tabIndex = -1;
  const highest = part("span", { className: "muted" }, ["view"], () =>
    runsInView(history) ? size(track.highestInView) : "not running",
  );
  const name = el("b", { title: track.label }, track.label);
  const flag =
    worst &&
    el("i", {
      className: "dot",
      title: worst.kind.replaceAll("_", " "),
      style: `background: var(--${worst.severity})`,
    });
  const title = button(`panel ${index}`, () => chooseTrack(index), { className: "plain" }, flag, name, highest);
  const element = el("div", { className: "panel" }, title, chart);
  return follow(element, ["track"], () => {
    element.classList.toggle("chosen", index === STATE.track);
    title.ariaPressed = index === STATE.track;
  });
}

function panelsSection() {
  follow(null, ["view"], () => DATA.tracks.forEach((track) => (track.highestInView = highestInView(track.history))));
  const omitted = DATA.omittedTracks
    ? ` ${counted(DATA.omittedTracks, "smaller one is", "smaller ones are")} left out.`
    : "";
  const title = heading(
    "Processes and devices",
    muted(`Each with its highest value in view, and all GPUs on one scale. Click one to look into it.${omitted}`),
  );
  return el("section", { id: "panels" }, title, el("div", { className: "panels" }, DATA.tracks.map(panel)));
}

/** It is made once, so that it keeps the keyboard's focus. */
function trackPicker() {
  const options = DATA.tracks.map((track, value) => el("option", { value }, track.label));
  const picker = el(
    "select",
    { id: "picker", ariaLabel: "Process and device", onchange: () => chooseTrack(Number(picker.value)) },
    options,
  );
  return follow(picker, ["track"], () => (picker.value = STATE.track));
}

function viewButtons() {
  return part("div", { id: "views", className: "buttons" }, ["track", "view"], () => {
    const views = (chosenTrack().views ??= namedViews());
    const show = (view, moment) => update({ view, ...(moment && { moment }) });
    return (DATA.overlay ? views.slice(0, 1) : views).map(([name, view, moment]) =>
      button(name, () => show(view, moment), { ariaPressed: String(view) === String(STATE.view) }, name),
    );
  });
}

function timelineLegend() {
  if (DATA.overlay) return DATA.tracks.map((track, index) => legendEntry(color(index), track.label));
  const [track, history] = [chosenTrack(), chosenHistory()];
  const toggle = (name, series) => {
    const isOn = !STATE.hidden.includes(series);
    const flip = () =>
      update({ hidden: isOn ? [...STATE.hidden, series] : STATE.hidden.filter((it) => it !== series) });
    const peak = !DATA.stretch && track.summary?.[`peak_${name}_bytes`];
    return (
      history.totals[series].some((bytes) => bytes >= 0) &&
      button(
        name,
        flip,
        { className: "plain toggle", ariaPressed: isOn, title: "Show or hide" },
        swatch(seriesColor(series)),
        name,
        peak && muted(` peak ${size(peak)}`),
      )
    );
  };
  return [
    SERIES.map(toggle),
    shownCapacity(track) && el("span", {}, el("i", { className: "dotted" }), `capacity ${size(track.capacity)}`),
    failuresOf(track).some(inView) && legendEntry("var(--critical)", "out of memory"),
    alertsOf(track).some(([time]) => inView(time)) && legendEntry("var(--warning)", "alert"),
    rangesInView(history).length && el("span", {}, el("i", { className: "range" }), "named range"),
  ];
}

function overlayTooltip(time, pixel) {
  const rows = DATA.tracks.map((track, index) => [
    color(index),
    track.label,
    track.history.total(track.history.main, pointedAt(track, time, pixel)?.row),
  ]);
  return tooltipBody(
    momentName({}, { time }),
    rows.filter((it) => it[2] != null).map(([fill, name, bytes]) => [fill, name, size(bytes)]),
  );
}

function layersPart() {
  const [legend, cut] = [el("div", { id: "layers-legend", className: "legend" }), muted()];
  const draw = (plot) => {
    const [traces, layout, { layers, bottom }] = layersChart(plot, chosenTrack());
    cut.textContent = bottom ? "The axis starts above zero to show what moves, so the steady sites are below it." : "";
    legend.replaceChildren(...layers.toReversed().map((layer) => siteLegendEntry(layer.name, layer.fill)));
    return [traces, layout];
  };
  const element = el("div", {}, el("div", { className: "heading" }, el("h3", {}, "Allocated, by call site"), cut));
  follow(element, ["track"], () => (element.hidden = !chosenHistory().layers.length));
  const describe = (time, pixel) => describePoint(chosenTrack(), time, pixel, (row) => layerRows(chosenHistory(), row));
  element.append(
    timeChart({
      id: "layers",
      label: "Allocated memory by call site",
      needs: ["track"],
      draw,
      describe,
      pick: pickMoment,
    }),
    legend,
  );
  return element;
}

function summaryNotice() {
  const [history, spans] = [chosenHistory(), chosenHistory().summarized(STATE.view)];
  if (!runsInView(history)) return note("Nothing was recorded of this process in the time that is in view.");
  if (!spans.length)
    return note(
      "Every recorded change in view is on this page.",
      !chosenTrack().hasTimes && " The file has no times, so the axis gives only their order.",
    );
  const decimals = decimalsFor(spans.at(-1)[1] - spans[0][0]);
  const [from, to] = [
    [Math.floor, spans[0][0]],
    [Math.ceil, spans.at(-1)[1]],
  ].map(([round, time]) => (round(time / 10 ** (9 - decimals)) / 10 ** decimals).toFixed(decimals));
  const kept = history.interval
    ? `the highest and lowest values of every ${duration(history.interval / NANOS)}`
    : "the highest values";
  const text = `In the shaded part the page has only a summary: ${kept}, and who held the memory at some moments. For all of a stretch, zoom to it and run `;
  return el(
    "p",
    { id: "summary-notice" },
    swatch("var(--summary-key)"),
    text,
    command(`memprof plot ${DATA.files} --from ${from} --to ${to} --output zoom.html`),
  );
}

function timelineSection() {
  const isDashboard = DATA.kind === "dashboard";
  const name = DATA.overlay ? null : DATA.tracks.length > 1 ? trackPicker() : muted(chosenTrack().label);
  const title = heading("Timeline", name, viewButtons());
  const legend = part("div", { className: "legend" }, ["track", "view", "hidden", "looks"], timelineLegend);
  const chart = timeChart({
    id: "timeline",
    label: `Memory over time. ${CHART_KEYS}`,
    needs: ["track", "hidden"],
    draw: (plot) => (DATA.overlay ? overlayChart(plot) : timelineChart(plot, chosenTrack())),
    describe: DATA.overlay
      ? overlayTooltip
      : (time, pixel) => describePoint(chosenTrack(), time, pixel, (row) => totalsRows(chosenTrack(), row)),
    pick: isDashboard ? pickMoment : null,
  });
  const notice = !DATA.overlay && part("div", { id: "detail" }, ["track", "view"], summaryNotice);
  const help = note(
    isDashboard ? `Click a moment to see who held the memory. ${CHART_KEYS}` : "Drag to zoom, double-click to reset.",
  );
  return el(
    "section",
    { id: "over-time" },
    title,
    legend,
    chart,
    isDashboard && layersPart(),
    el("div", { className: "help" }, notice, help),
  );
}
