//! Works out which GPU each of nvidia-smi's rows is about, and which rows were sampled together.

use anyhow::{Result, bail, ensure};
use rustc_hash::FxHashSet;

use super::smi_table::{GPU_QUERY, GpuLabel, Row, SmiLog};
use crate::import::session::MAX_GPUS;

/// Rows with no id are tried as the GPUs of a node of up to this many.
const MAX_UNNAMED_GPUS: usize = 16;
/// The time between two rounds, or the difference between two GPUs, is this many times that within one.
const MIN_CONTRAST: u64 = 4;
/// Rows this close together are of one round, and rows this far apart never are.
const MIN_PAUSE_NS: u64 = 50_000_000;
const MAX_PAUSE_NS: u64 = 5_000_000_000;
/// A log's longest pauses may be its interruptions, and not its interval.
const MAX_ROUND_NS: u64 = 500_000_000;

impl GpuLabel {
    fn has_id(&self) -> bool {
        self.index.is_some() || self.uuid.is_some() || self.bus.is_some() || self.serial.is_some()
    }

    /// By the best id that both have. Two GPUs on one board share a serial number.
    fn is_same(&self, other: &Self) -> bool {
        let texts = [(&self.uuid, &other.uuid), (&self.bus, &other.bus)];
        let by_text = texts.into_iter().find_map(|(a, b)| Some(a.as_ref()? == b.as_ref()?));
        let by_index = self.index.zip(other.index).map(|(a, b)| a == b);
        by_text.or(by_index).unwrap_or(self.serial.is_some() && self.serial == other.serial)
    }

    fn merge(&mut self, other: &Self) {
        let Self { index, uuid, bus, serial, name, total } = other.clone();
        (self.index, self.total) = (self.index.or(index), self.total.or(total));
        for (own, other) in [
            (&mut self.uuid, uuid),
            (&mut self.bus, bus),
            (&mut self.serial, serial),
            (&mut self.name, name),
        ] {
            *own = own.take().or(other);
        }
    }
}

/// Returns the node's GPUs, and makes each row's `gpu` an index into them.
pub fn number_gpus(log: &mut SmiLog, notes: &mut Vec<String>) -> Result<Vec<GpuLabel>> {
    let mut gpus: Vec<GpuLabel> = Vec::new();
    let mut position_of = |label: &GpuLabel| {
        let known = gpus.iter().position(|it| it.is_same(label)).unwrap_or(gpus.len());
        // An index is kept as the GPU's number, unless another GPU has it.
        let is_free = |it: &usize| gpus.get(*it).is_none_or(|it| !it.has_id());
        let wanted = label.index.and_then(|it| it.try_into().ok()).filter(is_free);
        let position = wanted.filter(|_| known == gpus.len()).unwrap_or(known);
        ensure!(
            position < MAX_GPUS,
            "it names over {MAX_GPUS} GPUs. Give each node's log as a file of its own"
        );
        gpus.resize(gpus.len().max(position + 1), GpuLabel::default());
        gpus[position].merge(label);
        Ok(position as u32)
    };
    let mut labels: Vec<_> = log.gpus.iter().enumerate().filter(|it| it.1.has_id()).collect();
    labels.sort_by_key(|it| it.1.index.is_none());
    let mut positions = vec![None; log.gpus.len()];
    for (id, label) in labels {
        positions[id] = Some(position_of(label)?);
    }

    let is_unnamed = |row: &Row| positions[row.gpu as usize].is_none();
    let unnamed: Vec<_> =
        log.rows.iter().filter(|it| is_unnamed(it) && it.process.is_none()).copied().collect();
    let count = unnamed_gpu_count(&unnamed, log.gpu_count, notes)?;
    gpus.resize(gpus.len().max(count), GpuLabel::default());
    if gpus.len() != 1 && log.rows.iter().any(|it| is_unnamed(it) && it.process.is_some())
        || gpus.iter().all(|it| !it.has_id()) && unnamed.is_empty()
    {
        notes.push("The processes' rows name no GPU, so each one's are added up under gpu:0. Add gpu_uuid to the query.".into());
    }
    let mut turn = 0;
    for row in &mut log.rows {
        row.gpu = positions[row.gpu as usize].unwrap_or_else(|| {
            if row.process.is_some() {
                return 0;
            }
            turn = if row.follows_header { 1 } else { turn % count + 1 };
            if gpus[turn - 1].total.is_none() {
                gpus[turn - 1].merge(&log.gpus[row.gpu as usize]);
            }
            turn as u32 - 1
        });
    }
    Ok(gpus)
}

/// How many GPUs take turns in rows that have no id.
fn unnamed_gpu_count(rows: &[Row], stated: Option<u64>, notes: &mut Vec<String>) -> Result<usize> {
    let blocks: Vec<_> = rows.chunk_by(|_, next| !next.follows_header).collect();
    let Some(longest) = blocks.iter().copied().max_by_key(|it| it.len()).filter(|it| it.len() > 1)
    else {
        return Ok(1);
    };
    let is_possible = |&count: &usize| {
        longest.iter().zip(&longest[count.min(longest.len())..]).all(|(a, b)| a.gpu == b.gpu)
    };
    let mut counts = (1..=MAX_UNNAMED_GPUS.min(longest.len())).filter(is_possible);
    let times: Option<Vec<_>> = longest.iter().map(|it| it.time).collect();
    // A loop in the shell prints the header before each round.
    let is_a_round =
        blocks.len() > 1 && blocks[..blocks.len() - 1].iter().all(|it| it.len() == longest.len());
    let found = match times {
        Some(times) => {
            let by_pauses = counts.clone().rfind(|&count| has_pauses_every(&times, count));
            let is_one_round = times[times.len() - 1].abs_diff(times[0]) < MIN_PAUSE_NS;
            by_pauses.or((is_a_round || is_one_round).then_some(longest.len()))
        }
        None => is_a_round.then_some(longest.len()),
    };
    let stated = stated.and_then(|it| counts.clone().find(|&count| count as u64 == it));
    if let Some(count) = found.filter(|&it| it <= MAX_UNNAMED_GPUS && is_possible(&it)).or(stated) {
        return Ok(count);
    }
    let changes = |lag: usize| -> u64 {
        let pairs = longest.iter().zip(&longest[lag..]);
        pairs.filter_map(|(a, b)| Some(a.used?.abs_diff(b.used?) >> 20)).sum::<u64>()
            / (longest.len() - lag) as u64
    };
    let takes_turns = (2..=MAX_UNNAMED_GPUS.min(longest.len() / 3))
        .any(|lag| changes(lag) * MIN_CONTRAST < changes(1));
    let has_times = longest[0].time.is_some();
    if counts.next() != Some(1) || takes_turns && !has_times {
        bail!(
            "its rows seem to be of several GPUs, but have no index, uuid or pci.bus_id. Log with `{GPU_QUERY}`"
        );
    }
    if !has_times {
        notes.push("The rows have no index and no timestamp, and are taken for samples of one GPU. If the node has more, add both to the query.".into());
    }
    Ok(1)
}

/// Whether the rows come in bursts of `count`, for nine in ten of the bursts.
fn has_pauses_every(times: &[u64], count: usize) -> bool {
    let bursts = || times.chunks_exact(count).zip(times.iter().skip(count).step_by(count));
    let is_burst = |(burst, next): &(&[u64], &u64)| {
        let longest_gap = burst.array_windows().map(|[a, b]| b.abs_diff(*a)).max().unwrap_or(0);
        next.abs_diff(burst[count - 1]) > longest_gap.saturating_mul(MIN_CONTRAST)
    };
    count > 1
        && bursts().count() > 0
        && bursts().filter(is_burst).count() * 10 >= bursts().count() * 9
}

/// Splits rows of one kind, GPUs' or processes', into rounds.
pub fn rounds(rows: &[Row], are_gpus_named: bool) -> impl Iterator<Item = &[Row]> {
    let pause = |last: &Row, next: &Row| Some(next.time?.abs_diff(last.time?));
    let mut pauses: Vec<_> = rows.array_windows().filter_map(|[a, b]| pause(a, b)).collect();
    pauses.sort_unstable();
    let between_rounds = pauses.get(pauses.len() * 99 / 100).map(|it| (it / 2).min(MAX_ROUND_NS));
    let has_headers = rows.iter().skip(1).any(|it| it.follows_header);
    let mut seen = FxHashSet::default();
    rows.chunk_by(move |last, next| {
        seen.insert((last.gpu, last.process));
        // A process has a row for each of its GPUs, so unless they are named a repeat needs a pause.
        let is_apart = are_gpus_named
            || pause(last, next).map_or(!has_headers, |it| Some(it) >= between_rounds);
        let is_repeat = is_apart && seen.contains(&(next.gpu, next.process));
        let is_same =
            !(next.follows_header || is_repeat || pause(last, next) >= Some(MAX_PAUSE_NS));
        if !is_same {
            seen.clear();
        }
        is_same
    })
}
