//! The progress bar of a long read.

use indicatif::{ProgressBar, ProgressStyle};

/// The bar shows only on a terminal.
pub fn progress_bar(length: Option<u64>, unit: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!(
        "{{wide_bar}} {{human_pos}} of {{human_len}} {unit}, {{eta}} left"
    ));
    length.zip(style.ok()).map_or_else(ProgressBar::hidden, |(length, style)| {
        ProgressBar::new(length).with_style(style)
    })
}
