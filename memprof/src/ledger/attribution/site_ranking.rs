//! The sites in order of their live bytes. An update costs as much as the sites that have changed,
//! and not as much as all of them, since a job may reach a new peak with each allocation.

use std::cmp::Reverse;
use std::collections::BTreeSet;

const MAX_TIMELINE_SITES: usize = 12;

/// A site is named by its index among an attribution's entries.
#[derive(Debug, Default)]
pub(super) struct SiteRanking {
    ranked: BTreeSet<(Reverse<u64>, u32)>,
    /// Each site that has changed since the last update, with its bytes in `ranked`.
    stale: Vec<(u32, u64)>,
    is_stale: Vec<bool>,
}

impl SiteRanking {
    /// Must precede each change to a site, which has `live` bytes until then.
    pub fn before_change(&mut self, site: u32, live: u64) {
        let index = site as usize;
        if self.is_stale.len() <= index {
            self.is_stale.resize(index + 1, false);
        }
        if !std::mem::replace(&mut self.is_stale[index], true) {
            self.stale.push((site, live));
        }
    }

    /// The largest sites that have live bytes, largest first.
    pub fn largest(&mut self, live: impl Fn(u32) -> u64) -> Vec<(u32, u64)> {
        for (site, before) in self.stale.drain(..) {
            self.is_stale[site as usize] = false;
            let now = live(site);
            if now != before {
                self.ranked.remove(&(Reverse(before), site));
                self.ranked.extend((now > 0).then_some((Reverse(now), site)));
            }
        }
        let largest = self.ranked.iter().take(MAX_TIMELINE_SITES);
        largest.map(|&(Reverse(bytes), site)| (site, bytes)).collect()
    }

    /// As [`Self::largest`], but leaves the ranking stale.
    pub fn peek_largest(&self, live: impl Fn(u32) -> u64) -> Vec<(u32, u64)> {
        let current = self.ranked.iter().filter(|&&(_, site)| !self.is_stale[site as usize]);
        let changed = self.stale.iter().map(|&(site, _)| (Reverse(live(site)), site));
        let mut sites: Vec<_> = current.take(MAX_TIMELINE_SITES).copied().chain(changed).collect();
        sites.sort_unstable();
        let largest = sites.into_iter().map(|(Reverse(bytes), site)| (site, bytes));
        largest.filter(|&(_, bytes)| bytes > 0).take(MAX_TIMELINE_SITES).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_update_reads_only_the_sites_that_changed() {
        let (mut ranking, reads) = (SiteRanking::default(), Cell::new(0));
        for site in 0..1000 {
            ranking.before_change(site, 0);
            ranking.largest(|_| {
                reads.set(reads.get() + 1);
                512
            });
        }
        assert_eq!(reads.get(), 1000);
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn the_largest_are_those_of_a_full_sort(
            changes in prop::collection::vec((0..30_u32, 0..6_u64, any::<bool>()), 0..200),
        ) {
            let (mut ranking, mut live) = (SiteRanking::default(), [0; 30]);
            for (site, bytes, updates) in changes {
                ranking.before_change(site, live[site as usize]);
                live[site as usize] = bytes;
                let mut expected: Vec<_> = (0..).zip(live).filter(|it| it.1 > 0).collect();
                expected.sort_by_key(|it| Reverse(it.1));
                expected.truncate(MAX_TIMELINE_SITES);
                prop_assert_eq!(&ranking.peek_largest(|site| live[site as usize]), &expected);
                if updates {
                    prop_assert_eq!(ranking.largest(|site| live[site as usize]), expected);
                }
            }
        }
    }
}
