//! The answer of `memprof whatif` as text.

use std::fmt::{self, Display, Formatter};

use super::findings::write_frame;
use super::format::{count, counted, plain, size, wrapped};
use crate::analysis::whatif::{BatchBasis, BatchSearch, ReplayFailure, WhatIf};
use crate::model::words::process_name;

const MAX_FAILING_BATCHES: usize = 8;

pub fn what_if(answer: &WhatIf) -> impl Display {
    fmt::from_fn(move |out| {
        // What was asked for comes first.
        let leads_with_cards = answer.tried_settings || answer.fits != Some(false);
        match answer.largest_batch.zip(answer.batch.as_ref()) {
            Some((largest, search)) => write_batch(out, largest, search)?,
            None if leads_with_cards => write_cards(out, answer)?,
            None => {}
        }
        write_verdict(out, answer)?;
        writeln!(out)?;
        if !leads_with_cards {
            write_cards(out, answer)?;
        }
        let steps = match answer.steps {
            0 => String::new(),
            steps => format!(" in {}", counted(steps.into(), "step", "steps")),
        };
        let check = match &answer.inexact_because {
            None => "Exact: replaying the recorded settings reproduces the recording.".into(),
            Some(reason) => format!("This is an estimate, because {reason}."),
        };
        let replayed = format!(
            "{check} The replay covers {}{steps} of {} on {}.",
            counted(answer.allocations, "allocation", "allocations"),
            process_name(answer.pid, &answer.command),
            answer.device
        );
        [&replayed]
            .into_iter()
            .chain(&answer.caveats)
            .try_for_each(|it| write!(out, "{}", wrapped(it, 0)))
    })
}

/// nvidia-smi gives a card's size in MiB, and so does this, with no rounding.
fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", count(bytes.div_ceil(1 << 20)))
}

fn write_batch(out: &mut Formatter, largest: u64, search: &BatchSearch) -> fmt::Result {
    let (about, basis) = match search.basis {
        BatchBasis::TwoRuns => ("", "from two runs"),
        BatchBasis::Estimate => ("about ", "an estimate"),
        BatchBasis::UpperBound => ("at most ", "an upper bound"),
    };
    let Some((allocated, reserved)) = search.peak_allocated_bytes.zip(search.peak_reserved_bytes)
    else {
        return writeln!(out, "No batch fits, not even one of 1 ({basis}).\n");
    };
    writeln!(out, "The largest batch that fits is {about}{} ({basis}).", count(largest))?;
    if search.basis != BatchBasis::UpperBound {
        writeln!(
            out,
            "  Its peaks are {} allocated and {} reserved.",
            size(allocated),
            size(reserved)
        )?;
    }
    if !search.failing_below.is_empty() {
        let some: Vec<_> =
            search.failing_below.iter().take(MAX_FAILING_BATCHES).map(|&it| count(it)).collect();
        let text = format!(
            "Some smaller batches fragment the pool and fail, such as {}.",
            some.join("; ")
        );
        write!(out, "{}", wrapped(&text, 2))?;
    }
    writeln!(out)
}

pub(super) fn write_cards(out: &mut Formatter, answer: &WhatIf) -> fmt::Result {
    let Some(smallest) = answer.smallest_capacity_bytes else { return Ok(()) };
    let at_least = if answer.ends_in_oom { "at least " } else { "" };
    let context = if answer.overhead_bytes == 0 { ", plus its context" } else { "" };
    writeln!(
        out,
        "The smallest GPU that the job needs has {at_least}{}{context}.",
        mebibytes(smallest)
    )?;
    match &answer.best_settings {
        Some(best) => writeln!(
            out,
            "The best settings tried lower that to {}: PYTORCH_CUDA_ALLOC_CONF={}",
            mebibytes(best.smallest_capacity_bytes),
            plain(&best.alloc_conf)
        )?,
        None if answer.tried_settings => {
            writeln!(out, "No other settings that were tried lower that by 1% or more.")?
        }
        None => {}
    }
    writeln!(out)
}

fn write_verdict(out: &mut Formatter, answer: &WhatIf) -> fmt::Result {
    let subject = match &answer.batch {
        Some(search) => format!("The recorded batch of {}", count(search.recorded)),
        None => "The job".into(),
    };
    let label = if answer.exact { "" } else { " (an estimate)" };
    let verdict = match (answer.capacity_bytes.map(mebibytes), answer.fits) {
        (None, _) => {
            "The recording lacks its GPU's size. Give --capacity to see if the job fits.".into()
        }
        (Some(card), Some(true)) => format!("{subject} fits a GPU of {card}{label}."),
        (Some(card), Some(false)) => format!("{subject} does not fit a GPU of {card}{label}."),
        (Some(card), None) => format!(
            "{subject} gets past its OOM on a GPU of {card}{label}. The trace ends there, so it may \
             need more later."
        ),
    };
    let is_claimed = answer.capacity_bytes.is_some() && answer.fits != Some(false);
    let doubt = if is_claimed && answer.overhead_bytes == 0 {
        " That leaves out its context, which was not recorded."
    } else {
        ""
    };
    write!(out, "{}", wrapped(&format!("{verdict}{doubt}"), 0))?;
    let settings = match answer.alloc_conf.as_deref() {
        Some("") => "the defaults".into(),
        Some(conf) => plain(conf),
        None => "not recorded".into(),
    };
    let others = answer.other_processes_bytes;
    let rows = [
        ("Peak allocated", Some(size(answer.peak_allocated_bytes))),
        ("Peak reserved", Some(size(answer.peak_reserved_bytes))),
        ("Context and driver", Some(answer.overhead_bytes).filter(|&it| it > 0).map(size)),
        ("Other processes", (others > 0).then(|| size(others))),
        ("Retries", Some(count(answer.retries))),
        ("Settings", Some(settings)),
    ];
    for (name, value) in rows.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        writeln!(out, "  {name:<20}{value}")?;
    }
    answer.failure.iter().try_for_each(|failure| write_failure(out, failure))
}

fn write_failure(out: &mut Formatter, failure: &ReplayFailure) -> fmt::Result {
    let when = match failure.step {
        0 => format!("At {:.1} s", failure.seconds),
        step => format!("In step {step}"),
    };
    let whose = if failure.allocation.is_some() { "a request" } else { "a library's request" };
    let text = format!(
        "{when}, {whose} for {} is {} over, with {} allocated and {} reserved.",
        size(failure.requested_bytes),
        size(failure.over_by_bytes),
        size(failure.allocated_bytes),
        size(failure.reserved_bytes)
    );
    write!(out, "\n{}", wrapped(&text, 2))?;
    let caller = failure.user_frame.iter().filter(|&it| Some(it) != failure.site.as_ref());
    let mut frames = failure.site.iter().map(|it| ("", it)).chain(caller.map(|it| ("from ", it)));
    frames.try_for_each(|(prefix, frame)| write_frame(out, prefix, frame))
}
