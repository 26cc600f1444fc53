use serde_json::Value;

use super::{Format, Kind, Metric, Style, dashboard, render};
use crate::analysis::PlotData;
use crate::model::Level;
use crate::testing::scenarios::out_of_memory_job;
use crate::testing::{GIB, MIB, Trace};

fn data(trace: &Trace) -> PlotData {
    PlotData::of(None, &trace.ledger())
}

#[test]
fn the_dashboard_embeds_names_so_that_they_cannot_end_the_script() {
    let name = "</script><img src=x>";
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(1, "python").load_torch().range(name, |trace| {
        trace.temporary(MIB);
    });
    let page = dashboard(&data(&trace)).unwrap();
    let json = page.split_once("id=\"data\">").unwrap().1.split_once("</script>").unwrap().0;

    let embedded: Value = serde_json::from_str(json).unwrap();
    assert_eq!(embedded["tracks"][0]["functions"][0]["name"], name);
    assert_eq!(embedded["tracks"][0]["summary"]["peak_allocated_bytes"], MIB);
}

#[test]
fn a_name_with_characters_that_xml_forbids_is_drawn_escaped() {
    let name = "a\u{fffe}\u{ffff}\0\u{1}";
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(1, name).load_torch().range(name, |trace| {
        trace.temporary(MIB);
    });
    let (data, style) = (data(&trace), Style { dpi: 10.0, ..Style::default() });
    for kind in [Kind::Dashboard, Kind::Timeline, Kind::Comparison, Kind::Heatmap] {
        let svg = String::from_utf8(render(&data, kind, Format::Svg, &style).unwrap()).unwrap();
        assert!(svg.contains(r"a\u{fffe}\u{ffff}\u{0}\u{1}"), "{kind:?}");
        assert!(render(&data, kind, Format::Png, &style).unwrap().starts_with(b"\x89PNG"));
    }
}

#[test]
fn an_svg_timeline_labels_its_series_the_capacity_and_the_oom() {
    let svg = render(&data(&out_of_memory_job()), Kind::Timeline, Format::Svg, &Style::default());
    let svg = String::from_utf8(svg.unwrap()).unwrap();
    for label in ["GiB", "allocated", "reserved", "used", "capacity", "out of memory"] {
        assert!(svg.lines().any(|line| line == label), "{label} is missing");
    }
}

#[test]
fn a_comparison_ranks_the_functions_by_the_chosen_metric() {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(1, "python").load_torch().at(&[("a.py", 1, "once")]).temporary(2 * GIB);
    trace.at(&[("a.py", 2, "often")]).temporary(GIB).temporary(GIB).temporary(GIB);
    let labels = |metric| {
        let style = Style { metric, ..Style::default() };
        let svg = render(&data(&trace), Kind::Comparison, Format::Svg, &style).unwrap();
        let svg = String::from_utf8(svg).unwrap();
        svg.lines().filter(|line| !line.starts_with('<')).skip(1).collect::<Vec<_>>().join(", ")
    };
    assert_eq!(labels(Metric::MemoryAllocated), "a.py in often, a.py in once, 3.0 GiB, 2.0 GiB");
    assert_eq!(labels(Metric::PeakMemory), "a.py in once, a.py in often, 2.0 GiB, 1.0 GiB");
}

#[test]
fn a_png_has_its_size_in_inches_times_its_dpi() {
    let style = Style { size: (8.0, 5.0), dpi: 20.0, ..Style::default() };
    let png = render(&data(&out_of_memory_job()), Kind::Heatmap, Format::Png, &style).unwrap();
    let image = resvg::tiny_skia::Pixmap::decode_png(&png).unwrap();
    assert_eq!((image.width(), image.height()), (160, 100));
}

#[test]
fn a_plot_that_cannot_be_drawn_says_what_to_do() {
    let error = |trace: &Trace, kind, dpi| {
        let style = Style { dpi, ..Style::default() };
        render(&data(trace), kind, Format::Png, &style).unwrap_err().to_string()
    };
    let mut trace = Trace::new(Level::Counters, 1, GIB);
    assert!(error(&trace, Kind::Timeline, 100.0).contains("nothing to plot"));
    trace.spawn(1, "python").load_torch().alloc(MIB);
    assert!(error(trace.sample(), Kind::Heatmap, 100.0).contains("Record at level tensor"));
    assert!(error(&trace, Kind::Timeline, 2000.0).contains("Lower --size or --dpi"));
}
