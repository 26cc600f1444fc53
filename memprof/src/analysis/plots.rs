//! The data of the plots, with what has been added to it since its release.

use std::ops::{Deref, DerefMut};
use std::path::Path;

use super::heaps::Heaps;
use super::plot_data::PlotData;
use crate::ledger::Ledger;
use crate::model::Keys;

/// It dereferences to its [`PlotData`], which cannot have another field.
#[derive(Default)]
pub(crate) struct Plots {
    data: PlotData,
    pub heaps: Heaps,
}

impl Plots {
    pub fn of(path: Option<&Path>, ledger: &Ledger, keys: Keys) -> Self {
        Self { data: PlotData::of(path, ledger), heaps: Heaps::of(ledger, keys) }
    }

    pub fn add(&mut self, path: Option<&Path>, ledger: &Ledger, is_brief: bool) {
        self.heaps.add(self.data.summary.recordings.len(), ledger, Keys::Shown, is_brief);
        self.data.add(path, ledger, is_brief);
    }
}

impl Deref for Plots {
    type Target = PlotData;

    fn deref(&self) -> &PlotData {
        &self.data
    }
}

impl DerefMut for Plots {
    fn deref_mut(&mut self) -> &mut PlotData {
        &mut self.data
    }
}
