/// A histogram with one bucket for each power of two.
#[derive(Clone, Debug)]
pub struct Log2Histogram([u64; 65]);

impl Default for Log2Histogram {
    fn default() -> Self {
        Self([0; 65])
    }
}

impl Log2Histogram {
    pub(super) fn record(&mut self, value: u64) {
        self.0[(u64::BITS - value.saturating_sub(1).leading_zeros()) as usize] += 1;
    }

    /// The upper bound and the count of each bucket that is not empty.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        let bounds = (0..).map(|power| 1_u64.checked_shl(power).unwrap_or(u64::MAX));
        bounds.zip(self.0).filter(|&(_, count)| count > 0)
    }
}
