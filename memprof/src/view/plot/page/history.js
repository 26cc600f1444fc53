// One track's history, as `analysis/history` packs it. A row is a state that the job was in. Times are
// nanoseconds on the page's axis.

// The flags of `rows.rs`.
const [IS_MOMENT, HAS_MAP, HOLDS, IS_SPIKE] = [1, 2, 4, 8];
/** The layer of all the sites that have none of their own. */
const OTHER_LAYER = 9;
const MAX_SAMPLE_DELAY = NANOS;

function runningSums(steps, start = 0) {
  const sums = steps instanceof Float64Array ? steps : new Float64Array(steps);
  for (let index = 0, total = start; index < sums.length; index++) sums[index] = total += sums[index];
  return sums;
}

/** Applies or undoes changes until it stands just after a row. */
class Cursor {
  constructor(changes, apply) {
    Object.assign(this, { rows: runningSums(changes.rows), apply, next: 0 });
  }

  seek(row) {
    while (this.next < this.rows.length && this.rows[this.next] <= row) this.apply(this.next++, 1);
    while (this.next > 0 && this.rows[this.next - 1] > row) this.apply(--this.next, -1);
  }
}

/** The blocks or segments that exist at a row, by address. */
class Placements {
  constructor(changes) {
    const addresses = runningSums(changes.addresses);
    this.live = new Map();
    this.cursor = new Cursor(changes, (index, sign) => {
      const [address, bytes] = [addresses[index], changes.bytes[index] * sign];
      if (bytes > 0) this.live.set(address, { address, bytes, source: changes.keys[index] });
      else this.live.delete(address);
    });
  }

  at(row) {
    this.cursor.seek(row);
    return [...this.live.values()].sort((a, b) => a.address - b.address);
  }
}

class TrackHistory {
  static async unpack(track) {
    const text = atob(track.history);
    const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
    const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    return new TrackHistory(await new Response(json).json(), track.offset);
  }

  constructor({ rows, ...packed }, offset) {
    Object.assign(this, packed, { offset, flags: rows.flags, length: rows.flags.length, layerChanges: rows.layers });
    this.times = runningSums(rows.times, offset);
    // A report at a time has all of that time's events, so only its last row is a moment.
    for (let row = 0; row + 1 < this.length; row++) {
      if (this.times[row] === this.times[row + 1]) this.flags[row] = (this.flags[row] & HOLDS) | IS_SPIKE;
    }
    this.turns = runningSums(rows.turns);
    this.totals = rows.totals.map((column) => runningSums(column));
    this.end += offset;
    this.exact = packed.exact.map((span) => span.map((time) => time + offset));
    this.turnStarts = packed.turn_starts.map(([number, time]) => [number, time + offset]);
    this.ranges = packed.ranges.map(([name, ...times]) => [name, ...times.map((seconds) => this.timeOf(seconds))]);
    /** The series that stands for the track: allocated, if any was. */
    this.main = [0, 2].find((series) => this.totals[series].some((bytes) => bytes > 0)) ?? 0;
    this.joined = this.joinIntervals();
    this.isStale = this.findStaleSamples();
  }

  timeOf(seconds) {
    return Math.round(seconds * NANOS) + this.offset;
  }

  /** The last row up to `time`, or -1. */
  rowAt(time) {
    return partition(this.length, (row) => this.times[row] <= time) - 1;
  }

  total(series, row) {
    return this.totals[series][row] >= 0 ? this.totals[series][row] : null;
  }

  isExact(time) {
    return this.exact.some(([from, to]) => from <= time && time <= to);
  }

  /** Whether who held the memory is known. Without sources, the totals are all there is to know. */
  isMoment(row) {
    return Boolean(this.sources.length ? this.flags[row] & IS_MOMENT : row >= 0 && !(this.flags[row] & IS_SPIKE));
  }

  /** Marks each row that is drawn as one band with the row before, since changes near it are missing. */
  joinIntervals() {
    const joined = new Uint8Array(this.length);
    const intervalOf = (row) => Math.floor((this.times[row] - this.offset) / this.interval);
    for (let first = 0, last = 0; this.interval && first < this.length; first = ++last) {
      if (this.flags[first] & HOLDS && this.isExact(this.times[first])) continue;
      let hasGap = false;
      while (
        last + 1 < this.length &&
        intervalOf(last + 1) === intervalOf(first) &&
        !(last > first && this.isExact(this.times[last]))
      ) {
        hasGap ||= !(this.flags[last] & HOLDS);
        last++;
      }
      joined.fill(hasGap, first + 1, last + 1);
    }
    return joined;
  }

  /** Marks the rows at which the pool has outgrown the last sample of used, and the next is yet to come. */
  findStaleSamples() {
    const [isStale, [, reserved, used]] = [new Uint8Array(this.length), this.totals];
    for (let row = 1; row < this.length; row++) {
      if (
        used[row] < 0 ||
        used[row] >= reserved[row] ||
        reserved[row] <= reserved[row - 1] ||
        used[row] !== used[row - 1]
      )
        continue;
      const first = row;
      while (used[row] === used[first]) row++;
      // A pool that sleeps, or has managed memory, stays above used.
      if ((this.times[row] ?? this.end) - this.times[first] <= MAX_SAMPLE_DELAY) isStale.fill(1, first, row);
    }
    return isStale;
  }

  /** The first and last row of what is drawn as one at `row`. */
  band(row) {
    let [first, last] = [row, row];
    while (this.joined[first]) first--;
    while (this.joined[last + 1]) last++;
    return [first, last];
  }

  /** The rows in view, as a first and a last for each pixel or, in a summary, each interval. */
  cells([from, to], pixels) {
    const [cells, end] = [[], this.rowAt(to)];
    if (end < 0 || from > this.end) return cells;
    const columnOf = (row) => Math.floor(((this.times[row] - from) * pixels) / (to - from));
    for (let row = this.band(Math.max(0, this.rowAt(from)))[0], stop = this.band(end)[1]; row <= stop; row++) {
      const cell = cells.at(-1);
      if (cell && (this.joined[row] || columnOf(row) === columnOf(cell[0]))) cell[1] = row;
      else cells.push([row, row]);
    }
    return cells;
  }

  /** The rows of the lowest and the highest known value, among those that pass `keep`. -1 if none. */
  extremes(series, [first, last], keep = () => true) {
    const values = this.totals[series];
    let [low, high] = [-1, -1];
    for (let row = Math.max(0, first); row <= last; row++) {
      if (values[row] < 0 || !keep(row)) continue;
      if (low < 0 || values[row] < values[low]) low = row;
      if (high < 0 || values[row] > values[high]) high = row;
    }
    return [low, high];
  }

  /** The next moment from `row` on in a direction, or -1. */
  nextMoment(row, direction) {
    while (row >= 0 && row < this.length && !this.isMoment(row)) row += direction;
    return row < this.length ? row : -1;
  }

  /** The moment that lasts through `time` or, where the page has none, the nearest. It keeps the time that was `asked` for. */
  momentNear(time) {
    const row = this.rowAt(time);
    if (this.isMoment(row) && this.flags[row] & HOLDS) return { row, time: Math.min(time, this.end), asked: time };
    const near = [this.nextMoment(row, -1), this.nextMoment(row + 1, 1)].filter((it) => it >= 0);
    return near.length
      ? { ...this.momentOf(largest(near, (it) => -Math.abs(this.times[it] - time))), asked: time }
      : null;
  }

  momentOf(row) {
    return row >= 0 ? { row, time: this.times[row] } : null;
  }

  peak() {
    const row = this.extremes(this.main, [0, this.length - 1])[1];
    return this.momentOf(row < 0 || this.isMoment(row) ? row : (this.momentNear(this.times[row])?.row ?? -1));
  }

  /** A higher value that the job had left by a row's own time, such as the peak between two polls. */
  spikeBefore(row) {
    const bytes = this.total(this.main, this.extremes(this.main, [this.rowAt(this.times[row] - 1) + 1, row])[1]);
    return bytes > this.total(this.main, row) ? bytes : null;
  }

  /** Each source that holds something at a moment. */
  held(row) {
    this.heldBytes ??= new Float64Array(this.sources.length);
    this.heldCursor ??= new Cursor(
      this.sums,
      (index, sign) => (this.heldBytes[this.sums.keys[index]] += sign * this.sums.bytes[index]),
    );
    this.heldCursor.seek(row);
    return this.sources
      .map((source, index) => ({ ...source, bytes: this.heldBytes[index] }))
      .filter((it) => it.bytes > 0);
  }

  /** The pool's segments and live blocks at a row, each in order of address, or null. */
  map(row) {
    if (!(this.flags[row] & HAS_MAP)) return null;
    this.placements ??= [this.segments, this.blocks].map((changes) => new Placements(changes));
    return this.placements.map((it) => it.at(row));
  }

  /** Each layer's bytes at each row. */
  layerBytes() {
    if (this.layerColumns) return this.layerColumns;
    const steps = Array.from({ length: OTHER_LAYER + 1 }, () => new Float64Array(this.length));
    runningSums(this.layerChanges.rows).forEach(
      (row, index) => (steps[this.layerChanges.keys[index]][row] += this.layerChanges.bytes[index]),
    );
    return (this.layerColumns = steps.map((column) => runningSums(column)));
  }

  /** From when to when the step or pass around `time` ran, if both are known. */
  turnSpan(time) {
    const index = partition(this.turnStarts.length, (it) => this.turnStarts[it][1] <= time) - 1;
    const [own, next] = [this.turnStarts[index], this.turnStarts[index + 1]];
    const lastNumber = next ? next[0] - 1 : this.turns.at(-1);
    return own && own[0] >= lastNumber ? [own[1], next?.[1] ?? this.end] : null;
  }

  /** The parts of a view for which the page has only a summary. */
  summarized([from, to]) {
    const [spans, end] = [[], Math.min(to, this.end)];
    let start = Math.max(from, this.times[0]);
    for (const [first, last] of [...this.exact, [end, end]]) {
      if (start < Math.min(first, end)) spans.push([start, Math.min(first, end)]);
      start = Math.max(start, last + 1);
    }
    return spans;
  }
}
