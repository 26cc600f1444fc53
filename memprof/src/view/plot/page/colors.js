// Colors. A call site has one on all tracks, and no two layers of a track share one.

const DARK_MODE = matchMedia("(prefers-color-scheme: dark)");
const SITE_COLORS = 12;
const SITE_INDICES = new Map();

const themeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const translucent = (hex, alpha) => `rgba(${channels(hex)}, ${alpha})`;

/** A color of `--palette`, lightened if it would be lost on a dark page. */
function paletteColor(index) {
  const rgb = channels(DATA.colors[index % DATA.colors.length]);
  const luma = 0.3 * rgb[0] + 0.6 * rgb[1] + 0.1 * rgb[2];
  const white = DARK_MODE.matches ? Math.max(0, (120 - luma) / (255 - luma + 1)) : 0;
  return `#${rgb
    .map((value) =>
      Math.round(value + (255 - value) * white)
        .toString(16)
        .padStart(2, "0"),
    )
    .join("")}`;
}

const color = (index) => (DATA.colors ? paletteColor(index) : themeColor(`color-${index % SITE_COLORS}`));
const seriesColor = (series) => (DATA.colors ? paletteColor(series) : themeColor(SERIES[series]));
const siteColor = (name) => (SITE_INDICES.has(name) ? color(SITE_INDICES.get(name)) : themeColor("other"));
const siteLegendEntry = (name, fill = siteColor(name)) => el("span", { title: name }, swatch(fill), shortSite(name));

/** The main track's sites choose first. Each takes the color that the fewest of its neighbors have. */
function assignSiteColors() {
  const lists = [chosenTrack(), ...DATA.tracks].map((track) => track.history.layers);
  const indices = [...Array(DATA.colors?.length ?? SITE_COLORS).keys()];
  for (const name of new Set(lists.flat())) {
    const taken = lists
      .filter((list) => list.includes(name))
      .flat()
      .map((other) => SITE_INDICES.get(other));
    SITE_INDICES.set(
      name,
      largest(indices, (index) => -taken.filter((it) => it === index).length),
    );
  }
}
