//! One time axis for several recordings, which starts with the earliest.

use crate::model::Nanos;

/// Where each recording starts on the axis, from its Unix time. A file with no times starts at 0.
pub(crate) fn offsets(starts: &[Option<u64>]) -> Vec<Nanos> {
    let earliest = starts.iter().flatten().min();
    starts.iter().map(|start| start.zip(earliest).map_or(0, |(own, first)| own - first)).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_without_times_does_not_move_the_start() {
        assert_eq!(super::offsets(&[Some(70), None, Some(50)]), [20, 0, 0]);
    }
}
