// Lays the page out.

function header() {
  document.title = `memprof: ${DATA.title}`;
  const stretch =
    DATA.stretch &&
    ` The charts cover ${exactSeconds(DATA.stretch[0])} s to ${DATA.stretch[1] < 2 ** 63 ? `${exactSeconds(DATA.stretch[1])} s` : "the end"}, for the processes that ran then. The findings cover the whole run.`;
  const clocks =
    DATA.tracks.some((track) => track.offset) &&
    " The charts count from that start, and the times in sentences from each recording's own.";
  const [verdict, ...remarks] = DATA.kind === "dashboard" ? [...DATA.verdict, ...DATA.jobs] : [];
  return el(
    "header",
    {},
    el("div", { className: "heading" }, el("h1", {}, document.title), muted(DATA.coverage, clocks, stretch)),
    verdict && el("p", { id: "verdict" }, withNames(verdict)),
    remarks.length && el("p", {}, withNames(remarks.join(" "))),
    DATA.warnings.map((text) => el("p", { className: "warning" }, el("b", {}, "Warning: "), text)),
  );
}

function sections() {
  const notes =
    DATA.notes.length &&
    el(
      "section",
      { id: "notes" },
      heading("Notes"),
      DATA.notes.map((text) => note(withNames(text))),
    );
  if (!DATA.tracks.length) return [findingsPart(), notes];
  if (["comparison", "heatmap"].includes(DATA.kind)) return functionsSection();
  const overTime = [DATA.tracks.length > 1 && !DATA.overlay && panelsSection(), timelineSection()];
  if (DATA.kind === "timeline") return overTime;
  return [
    findingsPart(),
    overTime,
    momentSection(),
    segmentsSection(),
    holdersSection(),
    modulesSection(),
    breakdownSection(),
    functionsSection(),
    notes,
  ];
}

async function show() {
  await Promise.all(DATA.tracks.map(async (track) => (track.history = await TrackHistory.unpack(track))));
  if (DATA.tracks.length) {
    if (["comparison", "heatmap"].includes(DATA.kind) && !chosenTrack().functions.length)
      STATE.track = DATA.tracks.findIndex((track) => track.functions.length);
    assignSiteColors();
    chooseOpening();
  }
  const main = document.querySelector("main");
  main.append(...present([header(), sections()]));
  await Promise.all(PARTS.map((it) => it.draw()));
  let width = main.clientWidth;
  new ResizeObserver(() => width !== main.clientWidth && update({ looks: (width = main.clientWidth) })).observe(main);
  DARK_MODE.addEventListener("change", () => update({ looks: width }));
  document.body.dataset.ready = performance.now();
}

show();
