// Call stacks: one in full, and all of a moment's as a flame graph.

/** A box narrower than this share of the graph joins its like in one. */
const MIN_BOX_SHARE = 1 / 300;
const ORIGIN_NAMES = { user: "your code", package: "a package", framework: "the framework" };

const isFolded = (frame) => frame.origin === "framework" || frame.origin === "native";
const frameKey = (frame) => `${frame.path}\n${frame.name}`;

/** Outermost call first, with each run of the framework's frames folded. `marked` is a frame's key. */
function stackList(frames, isCut, marked) {
  const line = (frame) =>
    el(
      "li",
      { className: `${frame.origin}${frameKey(frame) === marked ? " marked" : ""}` },
      el("code", {}, frame.name),
      frame.source && el("code", { className: "source" }, frame.source),
      el("small", {}, frame.path),
    );
  const runs = [];
  for (const frame of frames) {
    const folds = isFolded(frame) && frameKey(frame) !== marked && !frames.every(isFolded);
    if (folds && Array.isArray(runs.at(-1))) runs.at(-1).push(frame);
    else runs.push(folds ? [frame] : frame);
  }
  const fold = (run) =>
    el(
      "li",
      { className: "fold" },
      el(
        "details",
        {},
        el("summary", {}, `${counted(run.length, "frame")} of the framework`),
        el("ol", {}, run.map(line)),
      ),
    );
  return el(
    "ol",
    { className: "stack-list" },
    isCut && el("li", { className: "muted" }, "The outer frames are missing."),
    runs.map((run) => (Array.isArray(run) ? fold(run) : line(run))),
  );
}

/** The boxes from the root to a source: its frames outside the framework, and its innermost. */
function flamePath(history, source) {
  if (source.stack == null) {
    const name = history.sites[source.site]?.name ?? "other sites";
    return [{ key: name, name, origin: "framework", folded: 0 }];
  }
  const stack = history.stacks[source.stack];
  if (stack.path?.length) return stack.path;
  const frames = stack.frames.map((index) => history.frames[index]);
  const innermost = frames.findLastIndex((frame) => frame.origin !== "native");
  let folded = 0;
  stack.path = frames.flatMap((frame, index) => {
    if (isFolded(frame) && index !== innermost) return (folded++, []);
    const box = { ...frame, key: frameKey(frame), folded };
    folded = 0;
    return [box];
  });
  return stack.path.length ? stack.path : flamePath(history, { site: source.site });
}

/** Each box has its bytes, the sources that pass through it, its callees, and the boxes above it. */
function flameTree(history, sources) {
  const box = (frame, callers) => ({ ...frame, callers, bytes: 0, sources: [], callees: new Map() });
  const root = box({ name: "all", origin: "root", folded: 0 }, []);
  for (const source of sources.toSorted(bySize)) {
    let at = root;
    for (const frame of [null, ...flamePath(history, source)]) {
      if (frame && !at.callees.has(frame.key)) at.callees.set(frame.key, box(frame, [...at.callers, at]));
      at = frame ? at.callees.get(frame.key) : at;
      at.bytes += source.bytes;
      at.sources.push(source);
    }
  }
  return root;
}

/** The deepest of the zoomed boxes that the moment still has. */
function zoomedBox(root) {
  let box = root;
  for (const key of STATE.flame) {
    if (!box.callees.has(key)) break;
    box = box.callees.get(key);
  }
  return box;
}

const zoomFlame = (box) => update({ flame: [...box.callers, box].slice(1).map((it) => it.key), site: null });

/** A narrow box loses its function first and then the end of its file, so that its line still tells it apart. */
function boxLabel(name) {
  const [, ...parts] = withoutDirectory(name).match(/^(.*?)(:\d+)?( in .*)?$/s);
  return el(
    "span",
    { className: "label" },
    ["file", "line", "function"].map((className, index) => parts[index] && el("span", { className }, parts[index])),
  );
}

function flameBox(box, root, className = "") {
  const fold = box.folded > 0 && el("em", {}, `+${box.folded}`);
  const key = [...box.callers, box].map((it) => it.key).join("\n");
  const element = button(
    `box ${key}`,
    () => zoomFlame(box),
    { className: `box ${box.origin} ${className}` },
    fold,
    boxLabel(box.name),
    bytesText(box.bytes, "b"),
  );
  const rows = [
    [`var(--${box.origin}-box)`, "here and in its callees", size(box.bytes)],
    [null, "total", size(root.bytes)],
  ];
  const above = box.folded > 0 && `It is called through ${counted(box.folded, "frame")} of the framework.`;
  return withTooltip(element, () => tooltipBody(box.name, rows, box.source, box.path, above));
}

function flameColumn(box, root, whole) {
  const callees = [...box.callees.values()].sort(bySize);
  const [drawn, small] = [true, false].map((isWide) =>
    callees.filter((it) => it.bytes >= whole * MIN_BOX_SHARE === isWide),
  );
  const column = (bytes, ...children) =>
    el("div", { className: "column", style: `width: ${(100 * bytes) / box.bytes}%` }, children);
  const [restName, rest] = [counted(small.length, "smaller call"), sum(small, (it) => it.bytes)];
  const restBox = () =>
    withTooltip(el("div", { className: "box framework" }, boxLabel(restName), bytesText(rest, "b")), () =>
      tooltipBody(restName, [
        ["var(--framework-box)", "together", size(rest)],
        [null, "total", size(root.bytes)],
      ]),
    );
  const columns = [
    ...drawn.map((it) => column(it.bytes, flameColumn(it, root, whole))),
    rest >= whole * MIN_BOX_SHARE && column(rest, restBox()),
  ];
  return [flameBox(box, root), el("div", { className: "callees" }, columns)];
}

/** The callers of a zoomed box stay above it, as the way back. */
function flameGraph(root) {
  const box = zoomedBox(root);
  const back = box !== root && button("unzoom", () => zoomFlame(root), { id: "unzoom" }, "← All stacks");
  const paths = root.sources.flatMap((source) => flamePath(chosenHistory(), source));
  const origins = new Set(paths.map((it) => it.origin));
  const key = Object.entries(ORIGIN_NAMES)
    .filter(([origin]) => origins.has(origin))
    .map(([origin, name]) => legendEntry(`var(--${origin}-box)`, name));
  const onkeydown = (event) => event.key === "Escape" && zoomFlame(root);
  return [
    el(
      "div",
      { className: "heading" },
      el("h3", {}, "Flame graph"),
      back,
      muted("Click a box to zoom in and see its whole stack."),
    ),
    el(
      "div",
      { id: "flame", onkeydown },
      box.callers.map((it) => flameBox(it, root, "caller")),
      flameColumn(box, root, box.bytes),
    ),
    el(
      "div",
      { className: "legend" },
      key,
      paths.some((it) => it.folded) &&
        muted(el("em", {}, "+N"), " that many frames of the framework are folded above the box"),
    ),
  ];
}

/** The largest of the stacks that the clicked site or box has. */
function wholeStack(history, root, held) {
  const box = zoomedBox(root);
  const sources = STATE.site != null ? held.filter((it) => it.site === STATE.site) : box === root ? [] : box.sources;
  const groups = Map.groupBy(
    sources.filter((it) => it.stack != null),
    (it) => it.stack,
  );
  const stacks = [...groups]
    .map(([index, own]) => ({ ...history.stacks[index], bytes: sum(own, (it) => it.bytes) }))
    .sort(bySize);
  if (!stacks[0]?.frames.length) return sources.length > 0 && note("The page has no stack for this memory.");
  const frames = stacks[0].frames.map((index) => history.frames[index]);
  const marked = STATE.site == null ? box : frames.findLast((frame) => frame.name === history.sites[STATE.site].name);
  const which = stacks.length > 1 ? `The largest of ${count(stacks.length)} stacks here` : "This stack";
  return el(
    "div",
    { id: "stack" },
    el(
      "div",
      { className: "heading" },
      el("h3", {}, "Whole stack"),
      muted(`${which} holds ${size(stacks[0].bytes)}. The outermost call is first.`),
    ),
    stackList(frames, stacks[0].is_cut, marked && frameKey(marked)),
  );
}
