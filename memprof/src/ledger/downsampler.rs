//! A series of bounded length that merges neighboring points when it is full.

/// A point of a [`Downsampler`].
pub(crate) trait Mergeable {
    const MAX_POINTS: usize;

    /// The index of the point's bucket, after the buckets have doubled in width `level` times.
    fn bucket(&self, level: u32) -> u64;

    /// Folds in a point that was pushed later.
    fn merge(&mut self, later: Self);
}

/// Keeps one point for each bucket that has any, and doubles the buckets' width to stay in bounds.
#[derive(Clone, Debug)]
pub(crate) struct Downsampler<P> {
    points: Vec<P>,
    level: u32,
}

impl<P> Default for Downsampler<P> {
    fn default() -> Self {
        Self { points: Vec::new(), level: 0 }
    }
}

impl<P: Mergeable> Downsampler<P> {
    pub fn points(&self) -> &[P] {
        &self.points
    }

    /// How many times the buckets have doubled in width.
    pub fn level(&self) -> u32 {
        self.level
    }

    #[inline]
    pub fn push(&mut self, point: P) {
        match self.points.last_mut() {
            Some(last) if last.bucket(self.level) >= point.bucket(self.level) => last.merge(point),
            _ => self.grow(point),
        }
    }

    #[cold]
    fn grow(&mut self, point: P) {
        self.append_or_merge(point);
        // Sparse points may need several doublings before any two share a bucket.
        while self.points.len() > P::MAX_POINTS {
            self.level += 1;
            for point in std::mem::take(&mut self.points) {
                self.append_or_merge(point);
            }
        }
    }

    /// A point that is out of order, as timestamps from two CPUs can be, joins the last bucket.
    fn append_or_merge(&mut self, point: P) {
        match self.points.last_mut() {
            Some(last) if last.bucket(self.level) >= point.bucket(self.level) => last.merge(point),
            // Most of a job's many series never get a second point.
            None => self.points = vec![point],
            _ => self.points.push(point),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Keeps every position that was merged into it, so that a test can see where each one went.
    #[derive(Debug)]
    struct Positions(Vec<u64>);

    impl Mergeable for Positions {
        const MAX_POINTS: usize = 4;

        fn bucket(&self, level: u32) -> u64 {
            self.0[0] >> level
        }

        fn merge(&mut self, later: Self) {
            self.0.extend(later.0);
        }
    }

    fn downsample(positions: &[u64]) -> (u32, Vec<Vec<u64>>) {
        let mut series = Downsampler::default();
        positions.iter().for_each(|&position| series.push(Positions(vec![position])));
        (series.level(), series.points().iter().map(|point| point.0.clone()).collect())
    }

    #[test]
    fn neighbors_merge_only_once_the_limit_is_passed() {
        assert_eq!(downsample(&[0, 1, 2, 3]), (0, vec![vec![0], vec![1], vec![2], vec![3]]));
        assert_eq!(downsample(&[0, 1, 2, 3, 4]), (1, vec![vec![0, 1], vec![2, 3], vec![4]]));
    }

    #[test]
    fn a_point_out_of_order_joins_the_last_bucket() {
        assert_eq!(downsample(&[1, 5, 2, 6]), (0, vec![vec![1], vec![5, 2], vec![6]]));
    }

    fn positions() -> impl Strategy<Value = Vec<u64>> {
        let position = (any::<u64>(), 0..64_u32).prop_map(|(bits, shift)| bits >> shift);
        prop::collection::vec(position, 0..60)
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn any_input_stays_bounded_and_is_kept_in_order(positions in positions()) {
            let (_, points) = downsample(&positions);
            prop_assert!(points.len() <= Positions::MAX_POINTS);
            prop_assert_eq!(points.concat(), positions);
        }

        #[test]
        fn sorted_input_is_grouped_at_the_finest_level_that_fits(mut positions in positions()) {
            positions.sort_unstable();
            let grouped = |level: u32| -> Vec<Vec<u64>> {
                positions.chunk_by(|a, b| a >> level == b >> level).map(Vec::from).collect()
            };
            let level = (0..64).find(|&level| grouped(level).len() <= Positions::MAX_POINTS).unwrap();
            prop_assert_eq!(downsample(&positions), (level, grouped(level)));
        }
    }
}
