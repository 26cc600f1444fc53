//! Adds up what damage made unreadable, and puts it into words.

use std::fmt::Display;
use std::path::Path;

use anyhow::anyhow;

use crate::model::{Event, Fact, Gap, LossReason, Nanos, ProcessId, words};

pub const FIX: &str = "If it is a copy, copy the original again; otherwise record again";
/// More damaged places than this are described as one range.
const MAX_LISTED_PLACES: u64 = 3;

pub fn unreadable(path: &Path, cause: impl Display) -> anyhow::Error {
    anyhow!("{} is damaged ({cause}). {FIX}", path.display())
}

/// A stretch of the stream that lacks events.
#[derive(Clone, Copy)]
pub struct Place {
    /// A lower bound, which is 0 if nothing is known.
    pub missing: u64,
    pub from: Nanos,
    /// `None` if the place has no known end.
    pub to: Option<Nanos>,
}

impl Place {
    pub fn merged(self, other: Self) -> Self {
        Self {
            missing: self.missing.saturating_add(other.missing),
            from: self.from.min(other.from),
            to: self.to.zip(other.to).map(|(one, other)| one.max(other)),
        }
    }

    pub fn lost_event(self) -> Option<Event> {
        let lost = Fact::Lost { reason: LossReason::Unreadable, count: self.missing };
        (self.missing > 0).then(|| Event::fact(self.from, ProcessId::NODE, lost))
    }

    fn times(self) -> String {
        match self.to {
            Some(to) => {
                format!("between {} and {}", seconds(self.from), seconds(to.max(self.from)))
            }
            None => format!("after {}", seconds(self.from)),
        }
    }
}

#[derive(Default)]
pub struct Damage {
    pub in_header: bool,
    /// The file does not say where it ends, so more may be missing there.
    pub is_lower_bound: bool,
    /// The first places, and all of them as one.
    listed: Vec<Place>,
    total: Option<Place>,
    places: u64,
}

impl Damage {
    pub fn add(&mut self, place: Place) {
        self.total = Some(self.total.map_or(place, |total| total.merged(place)));
        self.places += 1;
        if self.places <= MAX_LISTED_PLACES {
            self.listed.push(place);
        }
    }

    pub fn has_places(&self) -> bool {
        self.places > 0
    }

    /// What is missing, or `None` if there is no damage.
    pub fn description(&self) -> Option<String> {
        let Some(total) = self.total else {
            return self.in_header.then(|| "its header is wrong, but no event is missing".into());
        };
        let times = if self.places <= MAX_LISTED_PLACES {
            self.listed.iter().map(|place| place.times()).collect::<Vec<_>>().join(", and ")
        } else {
            format!("in {} places {}", words::count(self.places), total.times())
        };
        let count = words::counted(total.missing, "event is", "events are");
        Some(match (total.missing, total.to) {
            (0, _) => format!("events may be missing {times}"),
            (_, Some(_)) if !self.is_lower_bound => format!("{count} missing {times}"),
            _ => format!("at least {count} missing {times}"),
        })
    }

    pub fn note(&self) -> Option<Event> {
        // A lost free, stack or exit changes what follows it too, and not only its own stretch.
        let effect = self.total.map_or_else(String::new, |total| {
            format!(", so figures and findings from {} on may be wrong", seconds(total.from))
        });
        let note = Gap::Damage.note(&format!(": {}{effect}. {FIX}.", self.description()?));
        Some(Event::fact(self.total.map_or(0, |total| total.from), ProcessId::NODE, note))
    }
}

fn seconds(time: Nanos) -> String {
    format!("{:.3} s", time as f64 / 1e9)
}
