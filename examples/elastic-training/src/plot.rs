//! The loss, and how far each elastic run is from its unbroken one.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::{CLUSTERS, Comparison};

const OURS: RGBColor = RGBColor(0, 114, 178);
const CONTROL: RGBColor = RGBColor(213, 94, 0);

impl Comparison {
    /// In units of the last place. Positive floats are ordered as their bits.
    fn distances(&self) -> impl Iterator<Item = (usize, u32)> {
        let pairs = self.unbroken.losses.iter().zip(&self.elastic.losses);
        pairs
            .map(|(a, b)| a.to_bits().abs_diff(b.to_bits()))
            .enumerate()
    }
}

pub fn draw(path: &Path, tree: &Comparison, ring: &Comparison) -> Result<()> {
    let (losses, font) = (&tree.elastic.losses, ("sans-serif", 17));
    let page = SVGBackend::new(path, (900, 560)).into_drawing_area();
    page.fill(&WHITE)?;
    let (top, bottom) = page.split_vertically(270);

    let highest = 1.15 * losses.iter().copied().fold(0.0, f32::max);
    let mut chart = ChartBuilder::on(&top);
    chart
        .caption("Training loss", font)
        .margin(12)
        .x_label_area_size(25)
        .y_label_area_size(55);
    let mut chart = chart.build_cartesian_2d(0..losses.len(), 0.0..highest)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .label_style(font)
        .y_labels(5)
        .draw()?;
    chart.draw_series(LineSeries::new(
        losses.iter().copied().enumerate(),
        OURS.stroke_width(2),
    ))?;
    for (part, (servers, per_server)) in CLUSTERS.into_iter().enumerate() {
        let start = part * losses.len() / CLUSTERS.len();
        chart.draw_series(LineSeries::new(
            [(start, 0.0), (start, highest)],
            BLACK.mix(0.3),
        ))?;
        chart.draw_series([Text::new(
            format!("{servers} x {per_server} ranks"),
            (start + 2, highest),
            font,
        )])?;
    }

    let furthest = ring
        .distances()
        .chain(tree.distances())
        .map(|(_, distance)| distance)
        .max()
        .unwrap_or(0);
    let mut chart = ChartBuilder::on(&bottom);
    chart.caption(
        "Distance of the loss from an unbroken one-rank run, in last places",
        font,
    );
    let mut chart = chart
        .margin(12)
        .x_label_area_size(45)
        .y_label_area_size(55)
        .build_cartesian_2d(0..losses.len(), 0..furthest + 1)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .label_style(font)
        .y_labels(5)
        .x_desc("step")
        .draw()?;
    for (name, comparison, colour) in [
        ("ordinary ring sum", ring, CONTROL),
        ("Shardwright", tree, OURS),
    ] {
        let line = chart.draw_series(LineSeries::new(
            comparison.distances(),
            colour.stroke_width(3),
        ))?;
        line.label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3)));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(font)
        .draw()?;
    Ok(page.present()?)
}
