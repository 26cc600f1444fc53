//! `memprof plot`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;

use super::options::parse;
use crate::files::{input, plots};
use crate::model::Nanos;
use crate::view::plot::{Kind, Metric, Palette, Style};

#[derive(Args)]
pub struct Arguments {
    /// Recordings, or any other files that `memprof analyze` takes
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Output file, ending in .html, .png or .svg
    #[arg(short, long, value_name = "FILE", default_value = "memprof.html")]
    output: PathBuf,
    /// The kind of plot
    #[arg(short, long, default_value = "dashboard")]
    kind: Kind,
    /// Plot only from this many seconds after the start of the (earliest) recording, in more detail
    #[arg(long, value_name = "SECONDS", value_parser = parse::moment, allow_negative_numbers = true)]
    from: Option<Nanos>,
    /// Plot only up to this many seconds after the start of the (earliest) recording
    #[arg(long, value_name = "SECONDS", value_parser = parse::moment, allow_negative_numbers = true)]
    to: Option<Nanos>,
    /// The metric that --kind comparison plots
    #[arg(long, default_value = "memory_allocated")]
    metric: Metric,
    /// Color palette
    #[arg(long, default_value = "viridis")]
    palette: Palette,
    /// Width and height of the plot, in inches
    #[arg(long, value_name = "WxH", default_value = "12x8", value_parser = parse::inches)]
    size: (f64, f64),
    /// Resolution of a PNG, in dots per inch
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(10..=1200))]
    dpi: u16,
    /// Font size of the ticks and values, in points
    #[arg(long, value_name = "N", default_value = "10", value_parser = parse::points)]
    font_size: f64,
    /// Font size of the title, in points
    #[arg(long, value_name = "N", default_value = "14", value_parser = parse::points)]
    title_size: f64,
    /// Font size of the axis labels, in points
    #[arg(long, value_name = "N", default_value = "12", value_parser = parse::points)]
    label_size: f64,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let &Arguments {
        ref files,
        ref output,
        kind,
        from,
        to,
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
    plots::format_of(output)?;
    let stretch = from.or(to).map(|_| from.unwrap_or(0)..=to.unwrap_or(Nanos::MAX));
    if let Some(stretch) = &stretch {
        ensure!(stretch.start() < stretch.end(), "--from must be earlier than --to");
        ensure!(
            matches!(kind, Kind::Dashboard | Kind::Timeline),
            "--from and --to need a plot over time. Use --kind dashboard or timeline"
        );
    }
    let mut data = plots::read(&input::traces(files)?, kind, stretch)?;
    data.details.files.clone_from(files);
    plots::write(&data, kind, &style, output)
}
