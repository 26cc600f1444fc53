//! `memprof plot`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use clap::{Args, ValueEnum as _};

use super::{input, output};
use crate::analysis::PlotData;
use crate::view::plot::{self, Format, Kind, Metric, Palette, Style};

#[derive(Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A name that ends in .html, .png or .svg
    #[arg(short, long, value_name = "X", default_value = "memprof.html")]
    output: PathBuf,
    #[arg(short, long, default_value = "dashboard")]
    kind: Kind,
    /// What a comparison compares
    #[arg(long, default_value = "memory_allocated")]
    metric: Metric,
    #[arg(long, default_value = "viridis")]
    palette: Palette,
    /// Width and height, in inches
    #[arg(long, value_name = "WxH", default_value = "12x8", value_parser = inches)]
    size: (f64, f64),
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(10..=1200))]
    dpi: u16,
    /// In points, of the ticks and values
    #[arg(long, value_name = "N", default_value = "10", value_parser = points)]
    font_size: f64,
    #[arg(long, value_name = "N", default_value = "14", value_parser = points)]
    title_size: f64,
    #[arg(long, value_name = "N", default_value = "12", value_parser = points)]
    label_size: f64,
}

fn inches(text: &str) -> Result<(f64, f64), &'static str> {
    let side = |text: &str| text.trim().parse().ok().filter(|side| (2.0..=100.0).contains(side));
    let size =
        text.split_once(['x', 'X', ',']).and_then(|(width, height)| side(width).zip(side(height)));
    size.ok_or("give a width and a height from 2 to 100 inches, such as 12x8")
}

fn points(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|size| (2.0..=72.0).contains(size)).ok_or("give a size from 2 to 72")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let &Arguments {
        ref files,
        ref output,
        kind,
        metric,
        palette,
        size,
        dpi,
        font_size,
        title_size,
        label_size,
    } = arguments;
    let style = Style {
        size,
        dpi: dpi.into(),
        font_sizes: [font_size, title_size, label_size],
        palette,
        metric,
        overlay: false,
    };
    format_of(output)?;
    write(&input::story(files)?, kind, &style, output)
}

pub fn format_of(path: &Path) -> Result<Format> {
    let format =
        path.extension().and_then(|extension| Format::from_str(extension.to_str()?, true).ok());
    format.with_context(|| {
        format!(
            "cannot tell what picture {} is. End its name in .html, .png or .svg",
            path.display()
        )
    })
}

pub fn write(story: &PlotData, kind: Kind, style: &Style, path: &Path) -> Result<()> {
    output::write_report(path, plot::render(story, kind, format_of(path)?, style)?)?;
    log::info!("Wrote {}", path.display());
    Ok(())
}

/// Every plot that the story has data for.
pub fn write_all(story: &PlotData, folder: &Path) -> Result<()> {
    output::create_folder(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let plots = [
        (Kind::Dashboard, "dashboard.html"),
        (Kind::Timeline, "memory_timeline.png"),
        (Kind::Comparison, "function_comparison.png"),
        (Kind::Heatmap, "memory_heatmap.png"),
    ];
    let count = if plot::functions(story).is_empty() { 2 } else { plots.len() };
    plots[..count]
        .iter()
        .try_for_each(|&(kind, name)| write(story, kind, &Style::default(), &folder.join(name)))
}
