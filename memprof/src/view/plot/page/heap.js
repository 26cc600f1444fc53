// What the heap walks found: what retains what, and the tree of modules.

/** One step of a holder's path: an index or a key, a frame's variable, or an attribute. */
const PATH_STEP = /\[(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^\]])*\]|(?: → |\.)?[^.[→]+?(?= → |[.[]|$)|./g;
const ROLE_NAMES = { parameter: "parameters", activation: "activations", other: "made in its calls" };
const MAX_SHAPES = 3;

/** Nests holders under the starts of their paths that they share. */
function holderTree(rows) {
  const root = { children: new Map() };
  for (const row of rows) {
    let node = root;
    for (const step of row.path.match(PATH_STEP) ?? []) {
      if (!node.children.has(step)) node.children.set(step, { name: step, bytes: 0, children: new Map() });
      node = node.children.get(step);
      node.bytes += row.bytes;
    }
    node.row ??= row;
  }
  const merged = (node) => {
    const children = [...node.children.values()].map(merged).sort(bySize);
    return children.length === 1 && !node.row
      ? { ...children[0], name: node.name + children[0].name }
      : { ...node, children };
  };
  return [...root.children.values()].map(merged).sort(bySize);
}

/** What a holder's own bytes are made of: a model's kinds of tensor, or an autograd graph. */
function insideOf(row) {
  const parts = row.parts.map(([bytes, path, contents]) => ({
    bytes,
    name: path.startsWith(row.path) ? path.slice(row.path.length) : path,
    contents,
  }));
  const rest = row.bytes - sum(parts, (it) => it.bytes);
  if (parts.length > 1) return rest > 0 ? [...parts, { bytes: rest, text: "its smaller tensors" }] : parts;
  return row.graphBytes ? [{ bytes: row.graphBytes, text: "what its autograd graph saved" }] : [];
}

const treeCell = (depth, ...children) =>
  el("td", { className: `tree${depth ? " child" : ""}`, style: `--depth: ${depth}` }, children);

function holderRows(node, depth, whole) {
  const name = node.text ? muted(node.text) : el("code", {}, node.name.trim());
  const fill = node.text && !depth ? "var(--other)" : seriesColor(0);
  const cells = [
    bytesText(node.bytes, "td"),
    shareBar(node.bytes, whole, fill),
    treeCell(depth, name, node.row?.note && note(node.row.note)),
    el("td", { className: "muted contents" }, node.row?.contents ?? node.contents),
  ];
  const children = [...(node.row ? insideOf(node.row) : []), ...(node.children ?? [])];
  return [el("tr", {}, cells), children.map((child) => holderRows(child, depth + 1, whole))];
}

/** The walk nearest to the moment, of those that found much. A cut one counts only if it is the last. */
function nearestWalk({ walks, history }) {
  const fullest = Math.max(...walks.map((walk) => walk.explained));
  const good = walks.filter((walk) => walk.explained >= fullest / 10 && (!walk.isCut || walk === walks.at(-1)));
  // The walk at a job's end may have waited long for an earlier one.
  const timeOf = (walk) => Math.min(history.timeOf(walk.seconds), DATA.stretch ? Infinity : history.end);
  const distance = (walk) => Math.abs(timeOf(walk) - (STATE.moment?.time ?? history.end));
  return walks.indexOf(largest((good.length ? good : walks).toReversed(), (walk) => -distance(walk)));
}

function holdersSection() {
  return part("section", { id: "holders" }, ["moment", "walk", "looks"], () => {
    const track = chosenTrack();
    if (!track.walks.some((walk) => walk.rows.length)) return null;
    const index = STATE.walk ?? nearestWalk(track);
    const { rows, caveat } = track.walks[index];
    const name = (walk) => `${walk.occasion || "when it was read"}${walk.isCut ? " (partial)" : ""}`;
    const options = [
      el("option", { value: "" }, `nearest heap walk: ${name(track.walks[nearestWalk(track)])}`),
      track.walks.map((walk, value) => el("option", { value }, name(walk))),
    ];
    const picker = el(
      "select",
      {
        ariaLabel: "Heap walk",
        dataset: { key: "walk" },
        onchange: () => update({ walk: picker.value ? Number(picker.value) : null }),
      },
      options,
    );
    picker.value = STATE.walk ?? "";
    const whole = sum(rows, (row) => row.bytes);
    const nodes = [
      ...holderTree(rows.filter((row) => row.contents)),
      ...rows.filter((row) => !row.contents).map(({ bytes, path }) => ({ bytes, text: path })),
    ];
    return [
      heading("What retains what", track.walks.length > 1 ? picker : muted(name(track.walks[0]))),
      el(
        "table",
        {},
        nodes.map((node) => holderRows(node, 0, whole)),
      ),
      caveat && note(caveat),
    ];
  });
}

/** The shapes of a module's own tensors. A gradient and an optimizer's state repeat their parameter's. */
function shapesOf(history, path) {
  const own = (Object.hasOwn(history.shapes, path) ? history.shapes[path] : [])
    .filter((it) => it.role in ROLE_NAMES)
    .sort((a, b) => (b.role === "parameter") - (a.role === "parameter"));
  const layout = (it) =>
    `${it.count > 1 ? `${count(it.count)} × ` : ""}${it.dtype ?? "(unknown dtype)"} [${it.shape.join(", ")}]`.replaceAll(
      " ",
      "\u00a0",
    );
  const line = ([role, shapes]) =>
    `${ROLE_NAMES[role]}: ${shapes.slice(0, MAX_SHAPES).map(layout).join(", ")}${shapes.length > MAX_SHAPES ? ", …" : ""}`;
  return [...Map.groupBy(own, (it) => it.role)].map((group) => el("small", {}, line(group)));
}

function modulesSection() {
  return part("section", { id: "modules" }, ["track", "looks"], () => {
    const { modules, history } = chosenTrack();
    if (!modules) return null;
    const used = [0, 1, 2, 3, 4].filter((column) => modules.rows.some((row) => row.bytes[column] > 0));
    const whole = Math.max(...modules.rows.map((row) => sum(row.bytes)));
    const row = ({ bytes, depth, label, path }) => {
      const bar = stackedBar(
        label,
        used.map((column) => [modules.columns[column], bytes[column], color(column)]),
      );
      bar.style.width = `${(100 * sum(bytes)) / whole}%`;
      const sizes = used.map((column) => (bytes[column] ? bytesText(bytes[column], "td") : el("td", {})));
      return el(
        "tr",
        {},
        treeCell(depth, path == null ? muted(label) : [el("code", {}, label), shapesOf(history, path)]),
        el("td", { className: "share" }, bar),
        sizes,
      );
    };
    const header = el(
      "tr",
      {},
      el("th", { colSpan: 2 }, "Module"),
      used.map((column) => el("th", { className: "size" }, swatch(color(column)), modules.columns[column])),
    );
    const when = modules.isAtPeak
      ? "at the peak of the whole run, with the shapes that heap walks saw"
      : "as the last heap walk found it";
    return [heading("By module", muted(when)), el("table", {}, header, modules.rows.map(row))];
  });
}
