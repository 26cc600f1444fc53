//! The plots as SVG.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::options::{Kind, Metric, Style};
use crate::analysis::{FunctionRow, PlotData, PlotDetails, Point, Track, seconds};
use crate::view::format::{duration, plain, shortened, size};

pub const DPI: f64 = 100.0;
/// More tracks than this share one pair of axes.
const MAX_PANELS: usize = 4;
/// In a stretch, values that differ by less than this share get an axis that starts above zero.
const MAX_FLAT_SPAN: f64 = 0.3;
const MIN_SIZE_SPAN: f64 = 0.005;
const TEXT_COLOR: RGBColor = RGBColor(40, 44, 52);
const GRID_COLOR: RGBColor = RGBColor(228, 230, 235);
const OTHERS_COLOR: RGBColor = RGBColor(150, 150, 150);
const OOM_COLOR: RGBColor = RGBColor(207, 34, 46);

// Indices into `Style::font_sizes`.
const TICK_FONT: usize = 0;
const TITLE_FONT: usize = 1;
const AXIS_FONT: usize = 2;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type ValueReader = fn(&Point) -> Option<u64>;

struct Line {
    name: String,
    points: Vec<(f64, f64)>,
    color: RGBColor,
}

/// The seconds that a timeline shows.
struct TimeAxis {
    span: Range<f64>,
    /// The user asked for them.
    is_stretch: bool,
}

pub(super) fn render(
    data: &PlotData,
    details: &PlotDetails,
    rows: &[FunctionRow],
    kind: Kind,
    style: &Style,
) -> Result<String> {
    let mut text = String::new();
    let pixels = ((style.size.0 * DPI) as u32, (style.size.1 * DPI) as u32);
    let area = SVGBackend::with_string(&mut text, pixels).into_drawing_area();
    area.fill(&WHITE)?;
    let inner = area.margin(12, 12, 12, 24);
    match kind {
        Kind::Dashboard if !rows.is_empty() => {
            let (upper, lower) = inner.split_vertically(pixels.1 * 11 / 20);
            timeline(&upper, data, details, style)?;
            heatmap(&lower, &rows[..rows.len().min(8)], style)?;
        }
        Kind::Dashboard | Kind::Timeline => timeline(&inner, data, details, style)?,
        Kind::Comparison => comparison(&inner, rows, style)?,
        Kind::Heatmap => heatmap(&inner, rows, style)?,
    }
    area.present()?;
    drop((area, inner));
    Ok(text)
}

/// Plotters shrinks text by a fifth, and a point is 1/72 of an inch.
fn font(style: &Style, which: usize) -> TextStyle<'static> {
    ("sans-serif", style.font_sizes[which] * DPI / 72.0 * 1.24).into_font().color(&TEXT_COLOR)
}

fn color(style: &Style, index: usize) -> RGBColor {
    let colors = style.palette.colors();
    let [red, green, blue] = colors[index % colors.len()];
    RGBColor(red, green, blue)
}

fn timeline(area: &Area, data: &PlotData, details: &PlotDetails, style: &Style) -> Result<()> {
    let offsets = data.offsets();
    let offset =
        |track: &Track| if style.overlay { 0.0 } else { seconds(offsets[track.recording]) };
    let line = |track: &Track, name: &str, read: ValueReader, color| Line {
        color,
        name: shortened(&plain(name), 60),
        points: details
            .points(track)
            .iter()
            .filter_map(|it| Some((it.seconds + offset(track), read(it)? as f64)))
            .collect(),
    };
    let ends = data
        .tracks
        .iter()
        .filter_map(|track| Some(details.points(track).last()?.seconds + offset(track)));
    let end = ends.fold(1e-3, f64::max);
    // A job spends its first seconds on imports.
    let starts = data.tracks.iter().filter_map(|track| {
        let first = details
            .points(track)
            .iter()
            .find(|it| it.allocated_bytes.max(it.used_bytes) > Some(0))?;
        Some(first.seconds + offset(track))
    });
    let start = starts.reduce(f64::min).filter(|&start| start < end).unwrap_or(0.0);
    let span = match details.stretch {
        Some(_) => start..end,
        None => (start - (end - start) / 50.0).max(0.0)..end + (end - start) / 100.0,
    };
    let time = TimeAxis { span, is_stretch: details.stretch.is_some() };
    let oom_times = |track: &Track| {
        let times = track.failures.iter().map(|time| time + offset(track));
        times.filter(|it| (time.span.start..=time.span.end).contains(it)).collect::<Vec<_>>()
    };
    if style.overlay || data.tracks.len() > MAX_PANELS {
        let (has_too_few_colors, main) =
            (data.tracks.len() > style.palette.colors().len(), data.main_track());
        let mut lines: Vec<_> = data
            .tracks
            .iter()
            .enumerate()
            .map(|(index, track)| {
                // With more tracks than colors, only the main track gets one.
                let (name, color) = match (has_too_few_colors, Some(index) == main) {
                    (false, _) => (&*track.label, color(style, index)),
                    (true, true) => (&*track.label, color(style, 0)),
                    (true, false) => (
                        if index == usize::from(main == Some(0)) { "others" } else { "" },
                        OTHERS_COLOR,
                    ),
                };
                line(track, name, |it| it.allocated_bytes.or(it.used_bytes), color)
            })
            .collect();
        lines.sort_by_key(|line| line.color != OTHERS_COLOR);
        let oom_times: Vec<_> = data.tracks.iter().flat_map(oom_times).collect();
        return panel(
            area,
            "Allocated memory",
            lines,
            data.tracks[0].capacity,
            &oom_times,
            &time,
            style,
        );
    }
    for (area, track) in area.split_evenly((data.tracks.len(), 1)).iter().zip(&data.tracks) {
        let series: [(_, ValueReader); 3] = [
            ("allocated", |it| it.allocated_bytes),
            ("reserved", |it| it.reserved_bytes),
            ("used", |it| it.used_bytes),
        ];
        // Allocated comes last, to lie on top.
        let lines = series.into_iter().enumerate().rev();
        let lines = lines
            .map(|(index, (name, read))| line(track, name, read, color(style, index)))
            .collect();
        panel(area, &plain(&track.label), lines, track.capacity, &oom_times(track), &time, style)?;
    }
    Ok(())
}

fn panel(
    area: &Area,
    title: &str,
    lines: Vec<Line>,
    capacity: Option<u64>,
    oom_times: &[f64],
    TimeAxis { span, is_stretch }: &TimeAxis,
    style: &Style,
) -> Result<()> {
    let values = lines.iter().flat_map(|line| &line.points).map(|it| it.1);
    let highest = values.clone().fold(1.0, f64::max);
    // A capacity far above the data would only flatten the lines.
    let capacity =
        capacity.map(|it| it as f64).filter(|&it| it <= 2.0 * highest || !oom_times.is_empty());
    let top = highest.max(capacity.unwrap_or(0.0));
    let (unit, unit_name) = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .map(|(power, name)| (f64::from(1 << power), name))
        .find(|it| top >= 2.0 * it.0)
        .unwrap_or((1.0, "bytes"));
    let height = (top - values.fold(top, f64::min)).max(top * MIN_SIZE_SPAN);
    let is_flat = *is_stretch && height < top * MAX_FLAT_SPAN;
    let bottom = if is_flat { top - 1.15 * height } else { 0.0 };
    let top = top + (top - bottom) * 0.12;
    let margin = style.font_sizes[TICK_FONT] + style.font_sizes[AXIS_FONT];
    let mut chart = ChartBuilder::on(area)
        .caption(title, font(style, TITLE_FONT))
        .margin_bottom(8)
        .x_label_area_size(margin * 2.2)
        .y_label_area_size(margin * 3.4)
        .build_cartesian_2d(span.clone(), bottom / unit..top / unit)?;
    let tick = |value: &f64| ((value * 1e7).round() / 1e7).to_string();
    (chart
        .configure_mesh()
        .x_desc("seconds")
        .y_desc(unit_name)
        .label_style(font(style, TICK_FONT))
        .axis_desc_style(font(style, AXIS_FONT)))
    .x_label_formatter(&tick)
    .y_label_formatter(&tick)
    .y_labels(6)
    .max_light_lines(0)
    .bold_line_style(GRID_COLOR)
    .axis_style(GRID_COLOR)
    .draw()?;

    let limit = capacity.map(|it| Line {
        name: "capacity".into(),
        points: vec![(span.start, it), (span.end, it)],
        color: TEXT_COLOR,
    });
    let oom_lines = oom_times.iter().enumerate().map(|(index, &time)| Line {
        name: if index == 0 { "out of memory" } else { "" }.into(),
        points: vec![(time, bottom), (time, top)],
        color: OOM_COLOR,
    });
    for mut line in
        lines.into_iter().filter(|it| !it.points.is_empty()).chain(limit).chain(oom_lines)
    {
        line.points.iter_mut().for_each(|point| point.0 = point.0.max(span.start));
        let color = line.color;
        let steps = line
            .points
            .array_windows()
            .flat_map(|&[(from, value), (to, _)]| [(from, value), (to, value)]);
        let points =
            steps.chain(line.points.last().copied()).map(|(time, value)| (time, value / unit));
        let series = chart.draw_series(LineSeries::new(points, color.stroke_width(2)))?;
        if !line.name.is_empty() {
            series.label(line.name).legend(move |(x, y)| {
                PathElement::new([(x, y), (x + 18, y)], color.stroke_width(3))
            });
        }
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend
        .position(if capacity.is_some() {
            SeriesLabelPosition::MiddleLeft
        } else {
            SeriesLabelPosition::UpperLeft
        })
        .background_style(WHITE.mix(0.8))
        .label_font(font(style, TICK_FONT))
        .draw()?)
}

fn time_of(row: &FunctionRow) -> String {
    format!("{}{}", if row.calls.is_none() { "≈ " } else { "" }, duration(row.seconds))
}

/// Writes the rows' names, and returns the area beside them and the height of a row.
fn draw_row_labels<'a>(
    area: &Area<'a>,
    rows: &[FunctionRow],
    style: &Style,
) -> Result<(Area<'a>, i32)> {
    let ((width, height), char_width) = (area.dim_in_pixel(), style.font_sizes[TICK_FONT] * 0.82);
    let longest = rows.iter().map(|row| plain(&row.name).chars().count()).max().unwrap_or(0);
    let max_chars = longest.min((f64::from(width) * 0.4 / char_width) as usize);
    let (names, rest) = area.split_horizontally((max_chars as f64 * char_width) as i32 + 16);
    let step = (height as i32 / rows.len() as i32).min(90);
    let right = font(style, TICK_FONT).pos(Pos::new(HPos::Right, VPos::Center));
    for (index, row) in (0..).zip(rows) {
        names.draw_text(
            &shortened(&plain(&row.name), max_chars),
            &right,
            (names.dim_in_pixel().0 as i32 - 10, index * step + step / 2),
        )?;
    }
    Ok((rest, step))
}

fn comparison(area: &Area, rows: &[FunctionRow], style: &Style) -> Result<()> {
    let (metric, mut rows) = (style.metric, rows.to_vec());
    rows.sort_by(|a, b| metric.of(b).total_cmp(&metric.of(a)));
    let title = match metric {
        Metric::MemoryAllocated => "Memory allocated, by function",
        Metric::ExecutionTime => "Time, by function",
        Metric::PeakMemory => "Peak memory, by function",
    };
    let (bars, step) = draw_row_labels(
        &area.titled(title, font(style, TITLE_FONT))?.margin(12, 0, 0, 0),
        &rows,
        style,
    )?;
    let max_length =
        (f64::from(bars.dim_in_pixel().0) - style.font_sizes[TICK_FONT] * 9.0).max(1.0);
    let left = font(style, TICK_FONT).pos(Pos::new(HPos::Left, VPos::Center));
    for (index, row) in (0..).zip(&rows) {
        let length = (max_length * metric.of(row) / metric.of(&rows[0]).max(1e-12)) as i32 + 1;
        bars.draw(&Rectangle::new(
            [(0, index * step + step / 6), (length, (index + 1) * step - step / 6)],
            color(style, 0).filled(),
        ))?;
        let value = if metric == Metric::ExecutionTime {
            time_of(row)
        } else {
            size(metric.of(row) as u64)
        };
        bars.draw_text(&value, &left, (length + 8, index * step + step / 2))?;
    }
    Ok(())
}

/// Each column is shaded by its own largest value.
fn heatmap(area: &Area, rows: &[FunctionRow], style: &Style) -> Result<()> {
    let heading = (style.font_sizes[AXIS_FONT] * 3.0) as i32;
    let area =
        area.titled("Time and memory of the whole run, by function", font(style, TITLE_FONT))?;
    let (cells, step) = draw_row_labels(&area.margin(heading, 0, 0, 0), rows, style)?;
    let width = cells.dim_in_pixel().0 as i32 / 4;
    let left = (area.dim_in_pixel().0 - cells.dim_in_pixel().0) as i32;
    let values = |row: &FunctionRow| {
        [row.seconds, row.allocated_bytes as f64, row.freed_bytes as f64, row.peak_bytes as f64]
    };
    let center = Pos::new(HPos::Center, VPos::Center);
    for (column, name) in (0..).zip(["Time", "Allocated", "Freed", "Peak"]) {
        area.draw_text(
            name,
            &font(style, AXIS_FONT).pos(center),
            (left + column * width + width / 2, heading * 3 / 5),
        )?;
        let largest = rows.iter().map(|row| values(row)[column as usize]).fold(1e-12, f64::max);
        for (index, row) in (0..).zip(rows) {
            let value = values(row)[column as usize];
            let [red, green, blue] = style.palette.heat(value / largest);
            let corners = [
                (column * width + 1, index * step + 1),
                ((column + 1) * width - 1, (index + 1) * step - 1),
            ];
            cells.draw(&Rectangle::new(corners, RGBColor(red, green, blue).filled()))?;
            let is_light = 3 * u32::from(red) + 6 * u32::from(green) + u32::from(blue) > 1400;
            let text = font(style, TICK_FONT)
                .color(if is_light { &TEXT_COLOR } else { &WHITE })
                .pos(center);
            let label = if column == 0 { time_of(row) } else { size(value as u64) };
            cells.draw_text(
                &label,
                &text,
                (column * width + width / 2, index * step + step / 2),
            )?;
        }
    }
    Ok(())
}
