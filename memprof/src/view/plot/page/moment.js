// Who held the memory at the chosen moment.

const MAX_VARIABLES = 8;
const MIN_VARIABLE_SHARE = 1 / 500;
const MORE_ROWS = 40;
const PART_COLORS = {
  tensors: "allocated",
  cache: "reserved",
  library: "color-4",
  context: "other",
  process: "color-3",
  free: "free",
};

/** Sums sources by one of their fields, largest first. */
function grouped(sources, field) {
  return [...Map.groupBy(sources, (it) => it[field])]
    .map(([index, own]) => ({ index, own, bytes: sum(own, (it) => it.bytes) }))
    .sort(bySize);
}

const plainRow = (name, bytes, whole) =>
  bytes > 0 &&
  el("tr", {}, bytesText(bytes, "td"), shareBar(bytes, whole, "var(--other)"), el("td", { className: "muted" }, name));

function siteRow(history, { index, bytes }, whole, namesCaller) {
  const site = history.sites[index];
  const choose = () => {
    update({ site: STATE.site === index ? null : index });
    document.getElementById("stack")?.scrollIntoView({ block: "nearest" });
  };
  const name = button(
    `site ${index}`,
    choose,
    { className: "plain link", title: site.name, ariaPressed: STATE.site === index },
    el("code", {}, shortSite(site.name)),
  );
  const details = [site.owner && `by ${site.owner}`, namesCaller && site.caller && `from ${site.caller}`]
    .filter((it) => it)
    .join(", ");
  const source = site.source && el("code", { className: "source" }, site.source);
  const bar = shareBar(bytes, whole, site.layer == null ? "var(--other)" : siteColor(site.name));
  return el(
    "tr",
    { className: "site" },
    bytesText(bytes, "td"),
    bar,
    el("td", {}, name, details && muted(` ${details}`), source),
  );
}

function siteRows(history, sources, whole) {
  const all = grouped(sources, "site");
  const shown = all.filter((it) => it.index != null).slice(0, STATE.maxSites);
  const listed = all.filter((it) => it.index != null).length - shown.length;
  const more =
    listed > 0 &&
    button(
      "more sites",
      () => update({ maxSites: STATE.maxSites + MORE_ROWS }),
      { className: "plain link" },
      "show more",
    );
  const name = all.some((it) => it.index == null) ? "other sites " : `${counted(listed, "smaller site")} `;
  // One caller for all tells nothing apart, and the flame graph has it.
  const namesCaller =
    new Set(shown.map((it) => history.sites[it.index].caller ?? history.sites[it.index].name)).size > 1;
  return [
    shown.map((it) => siteRow(history, it, whole, namesCaller)),
    plainRow([name, more], sum(all, (it) => it.bytes) - sum(shown, (it) => it.bytes), whole),
  ];
}

function sitesTable(history, held, allocated) {
  const [inside, outside] = [true, false].map((isAllocated) => held.filter((it) => it.is_allocated === isAllocated));
  const whole = Math.max(allocated, ...[inside, outside].map((list) => sum(list, (it) => it.bytes)));
  const untraced = plainRow("no traced allocation", allocated - sum(inside, (it) => it.bytes), whole);
  return el(
    "div",
    {},
    el("h3", {}, "Call sites"),
    el("table", { id: "sites" }, siteRows(history, inside, whole), untraced),
    outside.length && [
      el("h3", {}, "Outside the pool"),
      el("table", { id: "outside" }, siteRows(history, outside, whole)),
    ],
  );
}

function variablesTable(history, held, allocated) {
  const named = grouped(
    held.filter((it) => it.holder != null),
    "holder",
  );
  const shown = named.filter((it) => it.bytes >= allocated * MIN_VARIABLE_SHARE).slice(0, MAX_VARIABLES);
  const [namedBytes, shownBytes] = [named, shown].map((list) => sum(list, (it) => it.bytes));
  const row = ({ index, own, bytes }) => {
    const fill = siteColor(history.sites[grouped(own, "site")[0].index]?.name);
    return el(
      "tr",
      {},
      bytesText(bytes, "td"),
      shareBar(bytes, allocated, fill),
      el("td", {}, el("code", {}, history.holders[index])),
    );
  };
  const rest = [
    plainRow(counted(named.length - shown.length, "smaller variable"), namedBytes - shownBytes, allocated),
    plainRow("not named, such as activations and temporaries", allocated - namedBytes, allocated),
  ];
  const basis = note(
    "Inferred: a block counts under the variable that a heap walk found holding blocks of its stack and size.",
  );
  return el("div", {}, el("h3", {}, "Variables"), el("table", { id: "variables" }, shown.map(row), rest), basis);
}

/** With `listsSites`, the live tensors are split by call site. */
function postMortem({ parts, holders, isFromPeak }, listsSites) {
  const fill = (kind) => `var(--${PART_COLORS[kind]})`;
  const [title, whole] = [
    `Post-mortem: the whole device at ${isFromPeak ? "the peak before it" : "that instant"}`,
    parts.filter((it) => it[2] !== "site"),
  ];
  const partRow = ([bytes, label, kind]) =>
    el(
      "tr",
      {},
      bytesText(bytes, "td"),
      kind === "site" ? treeCell(1, el("code", {}, label)) : el("td", {}, swatch(fill(kind)), label),
    );
  const holderRow = ([bytes, path, contents]) =>
    el("tr", {}, bytesText(bytes, "td"), el("td", {}, el("code", {}, path), el("small", {}, contents)));
  const bar = stackedBar(
    title,
    whole.map(([bytes, label, kind]) => [label, bytes, fill(kind)]),
  );
  return el(
    "div",
    { id: "post-mortem", className: "pair" },
    parts.length && el("div", {}, el("h3", {}, title), bar, el("table", {}, (listsSites ? parts : whole).map(partRow))),
    holders.length &&
      el("div", {}, el("h3", {}, "Variables that held the most"), el("table", {}, holders.map(holderRow))),
  );
}

function momentHeading(track) {
  const [{ history }, { row, time }] = [track, STATE.moment];
  const [peak, failures] = [(track.peak ??= history.peak()), failuresOf(track)];
  const failure = failures.find((it) => it > time) ?? failures[0];
  const isPeak = row === peak?.row && !history.spikeBefore(row);
  const occasion = failures.includes(time)
    ? "the OOM"
    : isPeak
      ? `the ${DATA.stretch ? "stretch's " : ""}peak`
      : time === history.end
        ? `the ${DATA.stretch ? "stretch's " : ""}end`
        : null;
  const title = `At ${occasion ? `${occasion}: ` : ""}${momentName(history, STATE.moment, 6)}`;
  const go = (name, moment) => moment && button(name, () => showMoment(moment), {}, name);
  const step = (text, direction, ariaLabel) =>
    button(text, () => stepMoment(direction), { ariaLabel, title: ariaLabel }, text);
  const buttons = [
    step("←", -1, "Previous change"),
    step("→", 1, "Next change"),
    go("Peak", peak),
    failure != null && go(failures.length > 1 ? "Next OOM" : "OOM", history.momentNear(failure)),
    go("End", history.momentNear(history.end)),
  ];
  return heading(title, DATA.tracks.length > 1 && muted(track.label), el("div", { className: "buttons" }, buttons));
}

function momentTotals({ history, summary }) {
  const tile = (name, series) => {
    const bytes = history.total(series, STATE.moment.row);
    return el(
      "div",
      { title: (bytes == null && summary?.unknown[name]) || "" },
      bytesText(bytes, "b"),
      muted(swatch(seriesColor(series)), seriesName(history, series, STATE.moment.row)),
    );
  };
  const report = el(
    "div",
    { className: "report" },
    muted("The report as it stood then"),
    command(`memprof analyze ${DATA.files} --at ${exactSeconds(STATE.moment.time)}`),
  );
  return el("div", { id: "moment-totals", className: "totals" }, SERIES.map(tile), report);
}

function momentRemarks(track) {
  const [{ history }, { row, time, asked = time }] = [track, STATE.moment];
  const [spike, wanted] = [history.spikeBefore(row), momentName({}, { time: asked }, 6)];
  const isOutside = asked > history.end || asked < history.times[0];
  return present([
    asked !== time &&
      (isOutside
        ? `Nothing was recorded of this process at ${wanted}, so this is its nearest moment.`
        : `At ${wanted} the page has only a summary, so this is the nearest moment that it has in full.`),
    spike && `Just before this, ${SERIES[history.main]} had reached ${size(spike)}.`,
    failureText(track, time),
  ]).map((text) => el("p", { className: "remark" }, text));
}

function momentSection() {
  return part("section", { id: "moment" }, ["moment", "flame", "site", "maxSites", "looks"], () => {
    if (!STATE.moment) return null;
    const [track, history] = [chosenTrack(), chosenHistory()];
    const [held, allocated] = [history.held(STATE.moment.row), history.total(0, STATE.moment.row)];
    const oom = oomAt(track, STATE.moment.time);
    const top = [momentHeading(track), momentTotals(track), momentRemarks(track), oom && postMortem(oom, !held.length)];
    if (!held.length)
      return [
        top,
        note(
          history.sources.length
            ? "No traced block is live at this moment."
            : "The recording has no call sites for this device.",
        ),
      ];
    const inside = held.filter((it) => it.is_allocated);
    const root = flameTree(history, inside.length ? inside : held);
    const tables = el(
      "div",
      { className: "tables" },
      sitesTable(history, held, allocated),
      history.holders.length && !oom?.holders.length && variablesTable(history, held, allocated),
    );
    return [top, tables, flameGraph(root), wholeStack(history, root, held)];
  });
}
