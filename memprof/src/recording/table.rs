//! Reads the intact rows of one table in order, and finds the next one after damage.

use std::mem::ManuallyDrop;

use rusqlite::{Connection, Statement};

use super::row::{Kind, Row};
use super::source::Source;
use super::state::Mark;

/// A corrupt b-tree can yield the same pages without end. So the rows that are read in vain may add
/// up to this many times the file's size, and then the table counts as ended.
const MAX_WASTE_FACTOR: u64 = 64;
/// What a row or a seek costs, beyond its payload.
const STEP_BYTES: u64 = 512;

/// SQLite cannot go on from where it is.
struct Blocked;

type Step = Result<Option<Row>, Blocked>;

pub struct Table<'a> {
    kind: Kind,
    source: &'a Source<'a>,
    database: &'a Connection,
    statement: Statement<'a>,
    /// The row that [`Self::pop`] gives next, and the one after it.
    head: Option<Row>,
    ahead: Option<Row>,
    /// Rows below this position are ignored.
    floor: i64,
    /// The position after that of the last row, where a new seek starts.
    resume_at: i64,
    /// How many of this table's events come before the next row, if none is missing.
    expected: i64,
    end: Option<Mark>,
    waste_left: u64,
    /// A row was malformed or out of order.
    pub has_bad_row: bool,
    /// SQLite reported an error.
    pub has_bad_page: bool,
}

impl<'a> Table<'a> {
    pub fn open(
        kind: Kind,
        source: &'a Source<'a>,
        database: &'a Connection,
    ) -> rusqlite::Result<Self> {
        let mut statement = database.prepare(&kind.query(source.has_checksums))?;
        statement.raw_bind_parameter(1, i64::MIN)?;
        let mut table = Self {
            kind,
            source,
            database,
            statement,
            head: None,
            ahead: None,
            floor: 0,
            resume_at: 0,
            expected: 0,
            end: source.state.and_then(|state| state.end),
            waste_left: source.bytes().saturating_mul(MAX_WASTE_FACTOR),
            has_bad_row: false,
            has_bad_page: false,
        };
        table.ahead = table.fetch();
        table.pop();
        Ok(table)
    }

    pub fn head(&self) -> Option<&Row> {
        self.head.as_ref()
    }

    pub fn has_two_rows(&self) -> bool {
        self.ahead.is_some()
    }

    pub fn pop(&mut self) -> Option<Row> {
        let Some(mut next) = self.ahead.take() else { return self.head.take() };
        // Nothing checks a position in format 1, and one that is too high would hide every row up
        // to it. So there a row is dropped if a lower one follows.
        let trusted = if self.source.has_checksums { Some(&next) } else { self.head() };
        self.floor = trusted.map_or(0, |row| row.position.saturating_add(1));
        self.ahead = self.fetch();
        while let Some(lower) = self.ahead.take_if(|row| row.position <= next.position) {
            self.has_bad_row = true;
            self.waste(lower.payload.len());
            next = lower;
            self.ahead = self.fetch();
        }
        self.head.replace(next)
    }

    fn fetch(&mut self) -> Option<Row> {
        // Rows past the high-water mark belong to a commit that was cut off, or is under way.
        if self.end.is_some_and(|end| self.expected >= self.kind.count_before(end)) {
            return None;
        }
        let mut step = self.step();
        let source = self.source;
        let is_next = self.is_next(&step)
            || source.retry(|| {
                self.drop_cache();
                step = self.seek(self.resume_at);
                self.is_next(&step)
            });
        let row = if is_next { step.ok()? } else { self.search(step) }?;
        self.resume_at = row.position.saturating_add(1);
        if let Some(mark) = row.mark() {
            self.expected = self.kind.count_before(mark).saturating_add(row.events);
        }
        Some(row)
    }

    /// Whether `step` is what an intact table would give, as far as the format can tell.
    fn is_next(&self, step: &Step) -> bool {
        match step {
            Ok(Some(row)) => {
                row.mark().is_none_or(|mark| self.kind.count_before(mark) == self.expected)
            }
            Ok(None) => self.end.is_none(),
            Err(Blocked) => false,
        }
    }

    /// Finds the earliest row that can still be reached, given what a seek to `resume_at` gave.
    ///
    /// A seek takes its own path from the root, so one far enough ahead avoids a bad page or a wrong
    /// pointer. The distance doubles until that happens, and a bisection then finds the first row.
    fn search(&mut self, first: Step) -> Option<Row> {
        self.has_bad_page |= first.is_err();
        let known = first.ok().flatten().map(|row| row.position);
        // The position of the earliest row so far, and the key that led to it.
        let mut best = known.map(|position| (position, self.resume_at));
        let mut is_clear = |table: &mut Self, key| match table.seek(key) {
            Ok(Some(row)) => {
                if best.is_none_or(|(position, _)| row.position < position) {
                    best = Some((row.position, key));
                }
                Some(row.position) != known
            }
            Ok(None) => true,
            Err(Blocked) => false,
        };
        let (mut low, mut high) = (self.resume_at, known.unwrap_or(self.limit()));
        let mut distance = 1_i64;
        while high.saturating_sub(low) > 1 {
            let key = low + distance.min((high - low) / 2);
            *if is_clear(self, key) { &mut high } else { &mut low } = key;
            distance = distance.saturating_mul(2);
        }
        self.seek(best?.1).ok()?
    }

    /// No row is wanted from this position on.
    fn limit(&self) -> i64 {
        self.end.map_or(i64::MAX, |end| end.events)
    }

    fn seek(&mut self, position: i64) -> Step {
        drop(self.statement.raw_query());
        self.statement.raw_bind_parameter(1, position).map_err(|_| Blocked)?;
        let step = self.step();
        self.waste(step.iter().flatten().map(|row| row.payload.len()).sum());
        step
    }

    /// Goes to the next intact row at or above the floor.
    fn step(&mut self) -> Step {
        let limit = self.limit();
        while self.waste_left > 0 {
            // Dropping the rows would reset the statement, and the next call must go on from here.
            let mut rows = ManuallyDrop::new(self.statement.raw_query());
            let Some(stored) = rows.next().map_err(|_| Blocked)? else { return Ok(None) };
            match self.kind.check(stored, self.source.has_checksums) {
                Some(row) if row.position >= limit => return Ok(None),
                Some(row) if row.position >= self.floor => return Ok(Some(row)),
                // A commit that was cut off can leave a page with two parents.
                Some(_) => {}
                None => self.has_bad_row = true,
            }
            let payload = stored.get_ref(self.kind.payload_column());
            let bytes = payload.ok().and_then(|it| it.as_bytes().ok()).map_or(0, <[u8]>::len);
            self.waste(bytes);
        }
        Err(Blocked)
    }

    fn waste(&mut self, payload_bytes: usize) {
        self.waste_left = self.waste_left.saturating_sub(STEP_BYTES + payload_bytes as u64);
    }

    /// Makes the next seek read its pages from the file again.
    fn drop_cache(&mut self) {
        drop(self.statement.raw_query());
        let _ = self.database.execute_batch("PRAGMA shrink_memory");
    }
}
