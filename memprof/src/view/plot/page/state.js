// What the user has chosen, and the parts of the page that follow it.

const STATE = {
  /** An index into DATA.tracks. */
  track: DATA.mainTrack,
  /** The first and last time that the charts show. */
  view: null,
  /** A row of the track's history, and a time at which it stood. */
  moment: null,
  /** The series that are switched off. */
  hidden: [],
  metric: DATA.metric,
  /** The keys of the boxes from the flame graph's root to the one that is zoomed. */
  flame: [],
  /** The site whose stack is shown, unless it is a box's. */
  site: null,
  /** A heap walk's index, or null to follow the moment. */
  walk: null,
  maxSites: 8,
  maxSegments: 12,
};
const PARTS = [];
const chosenTrack = () => DATA.tracks[STATE.track];
const chosenHistory = () => chosenTrack().history;
const inView = (time) => STATE.view[0] <= time && time <= STATE.view[1];
const runsInView = (history) => history.times[0] <= STATE.view[1] && history.end >= STATE.view[0];

/** Draws `element` now and whenever one of the keys in `needs` changes. "looks" is the theme and the width. */
function follow(element, needs, draw) {
  PARTS.push({ element, needs, draw });
  return element;
}

/** A part whose children `build` makes anew each time. It hides while there are none. */
function part(tag, properties, needs, build) {
  const element = el(tag, properties);
  return follow(element, needs, () => {
    const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
    element.replaceChildren(...present([build()]));
    element.hidden = !element.firstChild;
    if (key)
      [...element.querySelectorAll("[data-key]")].find((it) => it.dataset.key === key)?.focus({ preventScroll: true });
  });
}

function update(changes) {
  Object.assign(STATE, changes);
  PARTS.filter((it) => it.needs.some((key) => key in changes)).forEach((it) => it.draw());
}

/** The view, the time and the metric stay. */
function chooseTrack(track, time = STATE.moment?.asked ?? STATE.moment?.time) {
  const history = DATA.tracks[track].history;
  update({
    track,
    moment: time == null ? history.peak() : history.momentNear(time),
    flame: [],
    site: null,
    walk: null,
  });
}

/** The times of a track's OOMs that the page covers. */
function failuresOf({ history, failures }) {
  const times = failures.map((seconds) => history.timeOf(seconds));
  return times.filter((time) => !DATA.stretch || (DATA.stretch[0] <= time && time <= DATA.stretch[1]));
}

/** The post-mortem of the track's OOM at `time`, if it has one. */
function oomAt(track, time) {
  return DATA.findings.find(
    (it) => it.oom && DATA.tracks[it.track] === track && track.history.timeOf(it.oom.seconds) === time,
  )?.oom;
}

const padded = ([from, to], share = 0.02) => {
  const margin = Math.max((to - from) * share, 1e3);
  return [from - margin, to + margin];
};

/** A job can spend most of a short run importing, before it has anything on a device. */
function firstActiveRow(history) {
  return Math.max(
    0,
    history.totals[history.main].findIndex((bytes) => bytes > 0),
  );
}

function wholeRun() {
  const spans = DATA.tracks
    .filter(({ history }) => history.length)
    .map((track) => {
      const [{ history }, failures] = [track, failuresOf(track)];
      return [
        Math.min(history.times[DATA.stretch ? 0 : firstActiveRow(history)], ...failures),
        Math.max(history.end, ...failures),
      ];
    });
  return padded(
    spans.length ? [Math.min(...spans.map((it) => it[0])), Math.max(...spans.map((it) => it[1]))] : [0, NANOS],
    DATA.stretch ? 0 : 0.015,
  );
}

/** What follows a long wait, such as for a lazy import, if nearly all changes come after that. */
function afterTheWait(history) {
  const [first, [start, end]] = [firstActiveRow(history), wholeRun()];
  const last = first + Math.floor((history.length - first) / 5);
  let resumed = first;
  for (let row = first + 1; row <= last; row++) {
    if (history.times[row] - history.times[row - 1] > (end - start) / 8) resumed = row;
  }
  const peers = DATA.tracks.map((track) => track.history).filter((other) => other.times[0] <= history.end);
  const view = [history.times[resumed], Math.max(...peers.map((other) => other.end))];
  return view[0] - start > (end - start) / 3 ? padded(view) : null;
}

/** From when memory was last near its lowest, since the loop began, to a failure. */
function climbTo(history, time) {
  const [values, last] = [history.totals[history.main], history.rowAt(time)];
  const loopStart = history.turnStarts.find((it) => it[1] < time)?.[1];
  const first = Math.max(firstActiveRow(history), loopStart == null ? 0 : history.rowAt(loopStart));
  const [low, high] = history.extremes(history.main, [first, last]).map((row) => values[row]);
  let row = last;
  while (row > first && values[row] > low + (high - low) / 20) row--;
  // Memory that is low again at the failure has no climb, so all that came before is shown.
  const start = history.times[row < last - 1 ? row + 1 : Math.min(first, last)];
  return start < time ? padded([Math.min(start, history.turnSpan(time)?.[0] ?? start), time], 0.06) : wholeRun();
}

/** The views worth a button: each a name, its times and, for some, a moment in it. */
function namedViews() {
  const [history, failure] = [chosenHistory(), failuresOf(chosenTrack()).at(-1)];
  const [peak, typical] = [history.peak(), history.turnStarts.find((it) => it[0] === history.typical_turn)];
  const turn = (name, time, moment) => {
    const span = history.turnSpan(time);
    return span && [`${name} ${history.turn}`, padded(span), moment];
  };
  const after = !DATA.stretch && afterTheWait(history);
  return [
    [DATA.stretch ? "Whole stretch" : "Whole run", wholeRun()],
    after && ["After the setup", after],
    typical && turn("Typical", typical[1]),
    peak && turn("Peak", peak.time, peak),
    failure != null && ["Climb to the OOM", climbTo(history, failure), history.momentNear(failure)],
  ].filter((view) => view);
}

/** Goes to a track's peak, and to all of its run if that is not in view. */
function showTrack(track) {
  chooseTrack(track, null);
  const history = chosenHistory();
  if (STATE.moment && !inView(STATE.moment.time)) zoomTo(padded([history.times[firstActiveRow(history)], history.end]));
}

function showFailure(track, time) {
  chooseTrack(track, time);
  update({ view: climbTo(chosenHistory(), time) });
}

/** Opens on the climb to an OOM that harmed the job, and else on the peak. */
function chooseOpening() {
  const [history, failures] = [chosenHistory(), failuresOf(chosenTrack())];
  const harmful = DATA.findings.find((it) => it.oom && it.track === STATE.track && it.severity !== "info");
  const failure = failures.find((time) => harmful && time === history.timeOf(harmful.oom.seconds));
  const isWhole = DATA.stretch || DATA.overlay;
  STATE.moment = failure == null ? history.peak() : history.momentNear(failure);
  STATE.view = (!isWhole && (failure == null ? afterTheWait(history) : climbTo(history, failure))) || wholeRun();
}

/** Keeps a view inside the run, and wide enough to draw. */
function zoomTo([from, to]) {
  const [start, end] = wholeRun();
  const length = clamp(to - from, 1e3, end - start);
  const first = clamp((from + to - length) / 2, start, end - length);
  update({ view: [first, first + length] });
}

/** Goes to a moment, and moves the view to it if need be. */
function showMoment(moment) {
  if (!moment) return;
  update({ moment });
  const [from, to] = STATE.view;
  if (!inView(moment.time)) zoomTo([moment.time - (to - from) / 2, moment.time + (to - from) / 2]);
}

function stepMoment(direction) {
  const history = chosenHistory();
  if (STATE.moment) showMoment(history.momentOf(history.nextMoment(STATE.moment.row + direction, direction)));
}
