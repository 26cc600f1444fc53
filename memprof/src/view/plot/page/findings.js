// The findings.

const OPEN_FINDINGS = 3;
const MAX_NAMED_HOLDERS = 3;

const labelled = (label, ...children) => el("p", {}, el("b", {}, `${label}: `), children);

function siteLines({ site, caller }) {
  const frames = [site, site && caller?.name !== site.name && caller].filter((frame) => frame);
  const line = (frame, index) =>
    el(
      "div",
      { title: frame.path ?? "" },
      index > 0 && "from ",
      frame.name,
      frame.source && el("code", { className: "source" }, frame.source),
    );
  return frames.length && el("div", { className: "code" }, frames.map(line));
}

/** An OOM names its largest holders, and another finding its holder unless the summary has. */
function heldBy({ oom, heldBy, summary }) {
  const holder = ([bytes, path], index) => [index > 0 && ", ", el("var", {}, path), ` (${size(bytes)})`];
  if (oom?.holders.length) return labelled("Most was held by", oom.holders.slice(0, MAX_NAMED_HOLDERS).map(holder));
  return heldBy && !summary.includes(`\`${heldBy}\``) && labelled("Held by", el("var", {}, heldBy));
}

function whatWouldFit({ oom: { cards, changes }, advice, file }) {
  const action = (it) => (advice.includes(it.action) ? "The fix above." : withNames(it.action));
  const change = (it) =>
    el("li", {}, el("b", {}, `Saves ${it.is_estimate ? "about " : ""}${size(it.saves_bytes)}. `), action(it));
  return (
    (cards?.length || changes.length) &&
    el(
      "div",
      { className: "oom-fit" },
      labelled("What would fit", cards?.join(" ")),
      changes.length && [
        note("These changes get past the failure in a replay, cheapest first:"),
        el("ul", {}, changes.map(change)),
      ],
      note("For another GPU, other settings or the largest batch: ", command(`memprof whatif ${file}`)),
    )
  );
}

/** The innermost call outside the framework is named even while the stack is closed. */
function requestStack({ stack, isCut }) {
  const asker = stack.findLast((frame) => !isFolded(frame)) ?? stack.at(-1);
  const summary =
    asker &&
    el(
      "summary",
      {},
      el("b", {}, "Requested by: "),
      el("code", {}, asker.name),
      muted(` and its stack of ${counted(stack.length, "frame")}`),
    );
  return asker && el("details", { className: "oom-stack" }, summary, stackList(stack, isCut, frameKey(asker)));
}

function findingSection(it) {
  const name = [it.kind, it.cause]
    .filter((word) => word)
    .join(": ")
    .replaceAll("_", " ");
  const history = DATA.tracks[it.track]?.history;
  const time = it.oom && (history ? history.timeOf(it.oom.seconds) : it.oom.seconds * NANOS);
  const isShown = it.oom
    ? history && failuresOf(DATA.tracks[it.track]).includes(time)
    : history && DATA.tracks.length > 1;
  const when = it.oom && `, at ${momentName(history ?? {}, { time, row: isShown ? history.rowAt(time) : -1 }, 3)}`;
  const show = () => {
    if (it.oom) showFailure(it.track, time);
    else showTrack(it.track);
    document.getElementById("over-time").scrollIntoView();
  };
  const title = heading(
    [el("span", { className: "severity" }, it.severity), capitalized(name)],
    muted(it.subject, when),
    isShown &&
      el(
        "div",
        { className: "buttons" },
        button("show", show, {}, it.oom ? "Show the post-mortem" : "Show on the timeline"),
      ),
  );
  return el(
    "section",
    { className: "finding", style: `--accent: var(--${it.severity})` },
    title,
    el("p", {}, withNames(it.summary)),
    siteLines(it),
    it.otherSites?.length && labelled("Also allocated at", it.otherSites.join(", ")),
    heldBy(it),
    it.oom && requestStack(it.oom),
    labelled("Fix", withNames(it.advice)),
    it.oom && whatWouldFit(it),
  );
}

function findingsPart() {
  // Many ranks can have one fault, so only the first of each kind is open.
  const isFirst = (it) => it === DATA.findings.find((other) => other.kind === it.kind && other.cause === it.cause);
  const first = DATA.findings.filter(isFirst).slice(0, OPEN_FINDINGS);
  const rest = DATA.findings.filter((it) => !first.includes(it));
  const unlisted = DATA.findingCount - DATA.findings.length;
  return el(
    "div",
    { id: "findings", className: "stack", hidden: !first.length },
    first.map(findingSection),
    rest.length &&
      el(
        "details",
        {},
        el("summary", {}, counted(rest.length, "more finding")),
        el("div", { className: "stack" }, rest.map(findingSection)),
      ),
    unlisted > 0 &&
      note(
        `And ${counted(unlisted, "less severe finding")}, which `,
        command(`memprof analyze ${DATA.files} --format json`),
        " lists.",
      ),
  );
}
