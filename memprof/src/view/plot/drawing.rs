//! The plots as SVG.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Kind, Metric, Style, functions};
use crate::analysis::{FunctionRow, PlotData, Point, Track};
use crate::view::format::{duration, plain, shortened, size};

pub const DOTS_AN_INCH: f64 = 100.0;
/// More tracks than this share one pair of axes.
const MOST_PANELS: usize = 4;
const INK: RGBColor = RGBColor(40, 44, 52);
const FAINT: RGBColor = RGBColor(228, 230, 235);
const GREY: RGBColor = RGBColor(150, 150, 150);
const ALARM: RGBColor = RGBColor(207, 34, 46);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Figure = fn(&Point) -> Option<u64>;

struct Line {
    name: String,
    points: Vec<(f64, f64)>,
    colour: RGBColor,
}

pub fn svg(story: &PlotData, kind: Kind, style: &Style) -> Result<String> {
    let mut text = String::new();
    let dots = ((style.size.0 * DOTS_AN_INCH) as u32, (style.size.1 * DOTS_AN_INCH) as u32);
    let area = SVGBackend::with_string(&mut text, dots).into_drawing_area();
    area.fill(&WHITE)?;
    let (inner, rows) = (area.margin(12, 12, 12, 24), functions(story));
    match kind {
        Kind::Dashboard if !rows.is_empty() => {
            let (upper, lower) = inner.split_vertically(dots.1 * 11 / 20);
            timeline(&upper, story, style)?;
            heatmap(&lower, &rows[..rows.len().min(8)], style)?;
        }
        Kind::Dashboard | Kind::Timeline => timeline(&inner, story, style)?,
        Kind::Comparison => comparison(&inner, rows, style)?,
        Kind::Heatmap => heatmap(&inner, rows, style)?,
    }
    area.present()?;
    drop((area, inner));
    Ok(text)
}

/// Plotters shrinks text by a fifth, and a point is 1/72 of an inch.
fn font(style: &Style, which: usize) -> TextStyle<'static> {
    ("sans-serif", style.font_sizes[which] * DOTS_AN_INCH / 72.0 * 1.24).into_font().color(&INK)
}

fn colour(style: &Style, index: usize) -> RGBColor {
    let colours = style.palette.colours();
    let [red, green, blue] = colours[index % colours.len()];
    RGBColor(red, green, blue)
}

fn timeline(area: &Area, story: &PlotData, style: &Style) -> Result<()> {
    let earliest = story.summary.recordings.iter().map(|it| it.started).min().unwrap_or(0);
    let offset = |track: &Track| {
        if style.overlay {
            0.0
        } else {
            (story.summary.recordings[track.recording].started - earliest) as f64 / 1e9
        }
    };
    let line = |track: &Track, name: &str, figure: Figure, colour| Line {
        colour,
        name: shortened(&plain(name), 60),
        points: track
            .points
            .iter()
            .filter_map(|it| Some((it.seconds + offset(track), figure(it)? as f64)))
            .collect(),
    };
    let ends =
        story.tracks.iter().filter_map(|track| Some(track.points.last()?.seconds + offset(track)));
    let end = ends.fold(1e-3, f64::max);
    // A job spends its first seconds on imports.
    let starts = story.tracks.iter().filter_map(|track| {
        let first =
            track.points.iter().find(|it| it.allocated_bytes.max(it.used_bytes) > Some(0))?;
        Some(first.seconds + offset(track))
    });
    let start = starts.reduce(f64::min).filter(|&start| start < end).unwrap_or(0.0);
    let span = (start - (end - start) / 50.0).max(0.0)..end + (end - start) / 100.0;
    let failures =
        |track: &Track| track.failures.iter().map(|time| time + offset(track)).collect::<Vec<_>>();
    if style.overlay || story.tracks.len() > MOST_PANELS {
        let (is_crowd, main) =
            (story.tracks.len() > style.palette.colours().len(), story.main_track());
        let mut lines: Vec<_> = story
            .tracks
            .iter()
            .enumerate()
            .map(|(index, track)| {
                // With too few colours for all, one stands out.
                let (name, colour) = match (is_crowd, Some(index) == main) {
                    (false, _) => (&*track.label, colour(style, index)),
                    (true, true) => (&*track.label, colour(style, 0)),
                    (true, false) => (
                        if index == usize::from(main == Some(0)) { "the others" } else { "" },
                        GREY,
                    ),
                };
                line(track, name, |it| it.allocated_bytes.or(it.used_bytes), colour)
            })
            .collect();
        lines.sort_by_key(|line| line.colour != GREY);
        let failures: Vec<_> = story.tracks.iter().flat_map(failures).collect();
        return panel(
            area,
            "Allocated memory",
            lines,
            story.tracks[0].capacity,
            &failures,
            &span,
            style,
        );
    }
    for (area, track) in area.split_evenly((story.tracks.len(), 1)).iter().zip(&story.tracks) {
        let figures: [(_, Figure); 3] = [
            ("allocated", |it| it.allocated_bytes),
            ("reserved", |it| it.reserved_bytes),
            ("used", |it| it.used_bytes),
        ];
        // Allocated comes last, to lie on top.
        let lines = figures.into_iter().enumerate().rev();
        let lines = lines
            .map(|(index, (name, figure))| line(track, name, figure, colour(style, index)))
            .collect();
        panel(area, &plain(&track.label), lines, track.capacity, &failures(track), &span, style)?;
    }
    Ok(())
}

fn panel(
    area: &Area,
    title: &str,
    lines: Vec<Line>,
    capacity: Option<u64>,
    failures: &[f64],
    span: &Range<f64>,
    style: &Style,
) -> Result<()> {
    let highest = lines.iter().flat_map(|line| &line.points).map(|it| it.1).fold(1.0, f64::max);
    // Far below it, the capacity would only flatten the lines.
    let capacity =
        capacity.map(|it| it as f64).filter(|&it| it <= 2.0 * highest || !failures.is_empty());
    let top = highest.max(capacity.unwrap_or(0.0));
    let (unit, unit_name) = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .map(|(power, name)| (f64::from(1 << power), name))
        .find(|it| top >= 2.0 * it.0)
        .unwrap_or((1.0, "bytes"));
    let (top, margin) = (top / unit * 1.12, style.font_sizes[0] + style.font_sizes[2]);
    let mut chart = ChartBuilder::on(area)
        .caption(title, font(style, 1))
        .margin_bottom(8)
        .x_label_area_size(margin * 2.2)
        .y_label_area_size(margin * 3.4)
        .build_cartesian_2d(span.clone(), 0.0..top)?;
    let tick = |value: &f64| ((value * 1e4).round() / 1e4).to_string();
    (chart
        .configure_mesh()
        .x_desc("seconds")
        .y_desc(unit_name)
        .label_style(font(style, 0))
        .axis_desc_style(font(style, 2)))
    .x_label_formatter(&tick)
    .y_label_formatter(&tick)
    .y_labels(6)
    .max_light_lines(0)
    .bold_line_style(FAINT)
    .axis_style(FAINT)
    .draw()?;

    let limit = capacity.map(|it| Line {
        name: "capacity".into(),
        points: vec![(span.start, it), (span.end, it)],
        colour: INK,
    });
    let failed = failures.iter().enumerate().map(|(index, &time)| Line {
        name: if index == 0 { "out of memory" } else { "" }.into(),
        points: vec![(time, 0.0), (time, top * unit)],
        colour: ALARM,
    });
    for mut line in lines.into_iter().filter(|it| !it.points.is_empty()).chain(limit).chain(failed)
    {
        line.points.iter_mut().for_each(|point| point.0 = point.0.max(span.start));
        let colour = line.colour;
        let stairs = line
            .points
            .array_windows()
            .flat_map(|&[(from, value), (to, _)]| [(from, value), (to, value)]);
        let points =
            stairs.chain(line.points.last().copied()).map(|(time, value)| (time, value / unit));
        let series = chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
        if !line.name.is_empty() {
            series.label(line.name).legend(move |(x, y)| {
                PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3))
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
        .label_font(font(style, 0))
        .draw()?)
}

fn time_of(row: &FunctionRow) -> String {
    format!("{}{}", if row.calls.is_none() { "≈ " } else { "" }, duration(row.seconds))
}

/// Writes the rows' names, and returns the area beside them and the height of a row.
fn labelled_rows<'a>(
    area: &Area<'a>,
    rows: &[FunctionRow],
    style: &Style,
) -> Result<(Area<'a>, i32)> {
    let ((width, height), letter) = (area.dim_in_pixel(), style.font_sizes[0] * 0.82);
    let longest = rows.iter().map(|row| plain(&row.name).chars().count()).max().unwrap_or(0);
    let letters = longest.min((f64::from(width) * 0.4 / letter) as usize);
    let (names, rest) = area.split_horizontally((letters as f64 * letter) as i32 + 16);
    let step = (height as i32 / rows.len() as i32).min(90);
    let right = font(style, 0).pos(Pos::new(HPos::Right, VPos::Center));
    for (index, row) in (0..).zip(rows) {
        names.draw_text(
            &shortened(&plain(&row.name), letters),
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
    let (bars, step) =
        labelled_rows(&area.titled(title, font(style, 1))?.margin(12, 0, 0, 0), &rows, style)?;
    let room = (f64::from(bars.dim_in_pixel().0) - style.font_sizes[0] * 9.0).max(1.0);
    let left = font(style, 0).pos(Pos::new(HPos::Left, VPos::Center));
    for (index, row) in (0..).zip(&rows) {
        let length = (room * metric.of(row) / metric.of(&rows[0]).max(1e-12)) as i32 + 1;
        bars.draw(&Rectangle::new(
            [(0, index * step + step / 6), (length, (index + 1) * step - step / 6)],
            colour(style, 0).filled(),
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
    let heading = (style.font_sizes[2] * 3.0) as i32;
    let area = area.titled("Time and memory, by function", font(style, 1))?;
    let (cells, step) = labelled_rows(&area.margin(heading, 0, 0, 0), rows, style)?;
    let width = cells.dim_in_pixel().0 as i32 / 4;
    let left = (area.dim_in_pixel().0 - cells.dim_in_pixel().0) as i32;
    let values = |row: &FunctionRow| {
        [row.seconds, row.allocated_bytes as f64, row.freed_bytes as f64, row.peak_bytes as f64]
    };
    let centre = Pos::new(HPos::Center, VPos::Center);
    for (column, name) in (0..).zip(["Time", "Allocated", "Freed", "Peak"]) {
        area.draw_text(
            name,
            &font(style, 2).pos(centre),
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
            let text = font(style, 0).color(if is_light { &INK } else { &WHITE }).pos(centre);
            let words = if column == 0 { time_of(row) } else { size(value as u64) };
            cells.draw_text(
                &words,
                &text,
                (column * width + width / 2, index * step + step / 2),
            )?;
        }
    }
    Ok(())
}
