// The pool's segments at the chosen moment, with the holes in them.

/** Neighbors narrower than this share of their segment are drawn as one, if both are live. */
const MIN_BLOCK_SHARE = 1 / 500;
const MORE_SEGMENTS = 200;

/** Each segment's blocks, in order: their bytes and, unless they are free, their site. */
function segmentsAt(history, row) {
  const map = history.map(row);
  if (!map) return null;
  const [[segments, live], special] = [
    map,
    new Map(history.special_segments.map(([address, ...rest]) => [address, rest])),
  ];
  let next = 0;
  return segments.map(({ address, bytes }) => {
    const [blocks, [stream, isPrivate] = []] = [[], special.get(address)];
    let at = address;
    for (; next < live.length && live[next].address < address + bytes; next++) {
      const block = live[next];
      blocks.push(
        [block.address - at, null],
        [block.bytes, history.sites[history.sources[block.source].site]?.name ?? "other sites"],
      );
      at = block.address + block.bytes;
    }
    blocks.push([address + bytes - at, null]);
    return { stream, isPrivate, blocks: blocks.filter(([length]) => length > 0) };
  });
}

function measured(segment) {
  const holes = segment.blocks.filter(([, site]) => site == null).map(([bytes]) => bytes);
  const [bytes, free] = [sum(segment.blocks, (it) => it[0]), sum(holes)];
  return {
    ...segment,
    bytes,
    free,
    largestFree: largest(holes, (it) => it) ?? 0,
    kind: free === 0 ? "full" : free < bytes ? "holes" : "empty",
  };
}

/** `alike` are segments with the same blocks, which share a row. */
function segmentRow(alike) {
  const [segment] = alike;
  const bars = [];
  for (const [bytes, site] of segment.blocks) {
    const last = bars.at(-1);
    const joins = last?.site != null && site != null && Math.max(last.bytes, bytes) < segment.bytes * MIN_BLOCK_SHARE;
    if (joins)
      Object.assign(last, {
        bytes: last.bytes + bytes,
        site: last.site === site ? site : "several sites",
        count: last.count + 1,
      });
    else bars.push({ bytes, site, count: 1 });
  }
  const fill = (site) => (site == null ? "var(--free)" : siteColor(site));
  const elements = bars.map(({ bytes, site }) =>
    el("i", {
      className: site == null ? "free" : "",
      style: `flex: ${bytes / segment.bytes} 0 0; background-color: ${fill(site)}`,
    }),
  );
  const describe = (event) => {
    const bar = bars[elements.indexOf(event.target)];
    const own = bar
      ? [[fill(bar.site), `${bar.site ?? "free"}${bar.count > 1 ? `, ${bar.count} blocks` : ""}`, size(bar.bytes)]]
      : [];
    return tooltipBody(`Segment with ${size(segment.free)} free`, [...own, [null, "total", size(segment.bytes)]]);
  };
  const where = [
    segment.stream && segment.stream !== "0" && `stream ${segment.stream}`,
    segment.isPrivate && "private pool",
  ]
    .filter((it) => it)
    .join(", ");
  return el(
    "tr",
    { className: segment.kind },
    el("td", { className: "size muted" }, alike.length > 1 && `${count(alike.length)} ×`),
    bytesText(segment.bytes, "td"),
    el("td", { className: "size muted" }, segment.free > 0 && size(segment.free)),
    el("td", {}, withTooltip(el("div", { className: "bar" }, elements), describe)),
    el("td", { className: "size muted" }, where),
  );
}

function kindCounts(segments) {
  const names = { holes: "with holes", empty: "empty", full: "full" };
  const counts = Object.entries(names).map(([kind, name]) => [segments.filter((it) => it.kind === kind).length, name]);
  return counts
    .filter(([number]) => number)
    .map(([number, name]) => `${count(number)} ${name}`)
    .join(", ");
}

/** Where the moment has no map, the last table that was read stands in, and says so. */
function segmentsSection() {
  return part("section", { id: "segments" }, ["moment", "maxSegments", "looks"], () => {
    const [history, cache] = [chosenHistory(), chosenTrack().summary?.cache];
    const own = STATE.moment && segmentsAt(history, STATE.moment.row);
    const order = { holes: 0, empty: 1, full: 2 };
    const all = (own ?? history.table.map((it) => ({ ...it, stream: it.stream.toString(16) }))).map(measured);
    all.sort((a, b) => order[a.kind] - order[b.kind] || b.free - a.free || b.bytes - a.bytes);
    if (!all.length) return null;
    const tableTime = cache ? `${(history.timeOf(cache.seconds) / NANOS).toFixed(3)} s` : "the end";
    const when = own
      ? `at ${momentName(history, STATE.moment, 6)}`
      : `as they were read at ${tableTime}; the page has no map of other moments here`;
    const rows = [...Map.groupBy(all, (it) => JSON.stringify([it.stream, it.isPrivate, it.blocks])).values()];
    const [shown, rest] = [rows.slice(0, STATE.maxSegments), rows.slice(STATE.maxSegments).flat()];
    const [free, missing] = [sum(all, (it) => it.free), own ? 0 : (cache?.segment_count ?? 0) - all.length];
    const largestFree = free
      ? ` ${size(free)} is free, in blocks of up to ${size(largest(all, (it) => it.largestFree).largestFree)}.`
      : "";
    const sites = new Set(
      shown.flatMap(([it]) =>
        it.blocks.map(([, site]) =>
          site == null || SITE_INDICES.has(site) ? site : history.layers.length ? "other sites" : "live",
        ),
      ),
    );
    const key = [...sites].filter((site) => site != null).map((site) => siteLegendEntry(site));
    const more = button(
      "more segments",
      () => update({ maxSegments: STATE.maxSegments + MORE_SEGMENTS }),
      { className: "plain link" },
      rows.length - shown.length > MORE_SEGMENTS ? "Show more" : "Show all",
    );
    return [
      heading("Segments and free blocks", muted(when)),
      el(
        "p",
        { id: "segment-totals" },
        `${size(sum(all, (it) => it.bytes))} in ${counted(all.length, "segment")}: ${kindCounts(all)}.${largestFree}`,
      ),
      el(
        "table",
        { className: "map" },
        el(
          "tr",
          {},
          ["", "Size", "Free"].map((name) => el("th", { className: "size" }, name)),
          el("th", { colSpan: 2 }, "Blocks in order of address, each segment at full width"),
        ),
        shown.map(segmentRow),
      ),
      rest.length && note(`And ${counted(rest.length, "more segment")}: ${kindCounts(rest)}. `, more),
      missing > 0 &&
        note(
          `${counted(missing, "more segment")}, with the least in holes, did not fit the page. `,
          command(`memprof analyze ${DATA.files} --blocks --format json`),
          " lists all.",
        ),
      el("div", { className: "legend" }, el("span", {}, el("i", { className: "swatch free" }), "free"), key),
    ];
  });
}
