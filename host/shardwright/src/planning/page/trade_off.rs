//! Every layout's time against its memory.

use std::collections::BTreeSet;
use std::fmt::{Error, Write};

use super::{COLOURS, Plan, escape, legend, section};

/// A logarithmic axis from `start` to `end` pixels.
struct Axis {
    low: f64,
    high: f64,
    start: f64,
    end: f64,
}

impl Axis {
    /// It covers the values, but no more than `most`, so that hopeless layouts do not squash the
    /// rest.
    fn covering(
        values: impl Iterator<Item = f64> + Clone,
        most: f64,
        start: f64,
        end: f64,
    ) -> Self {
        let (low, high) = (
            values.clone().fold(f64::MAX, f64::min),
            values.fold(0.0, f64::max).min(most),
        );
        Self {
            low: low / 1.15,
            high: high * 1.15,
            start,
            end,
        }
    }

    fn at(&self, value: f64) -> f64 {
        self.start
            + (self.end - self.start)
                * ((value / self.low).ln() / (self.high / self.low).ln()).min(1.0)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let decades = self.low.log10().floor() as i32..=self.high.log10() as i32;
        let steps: &[f64] = if self.high < 3.0 * self.low {
            &[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0]
        } else {
            &[1.0, 2.0, 5.0]
        };
        decades
            .flat_map(move |decade| steps.iter().map(move |step| step * 10f64.powi(decade)))
            .filter(|tick| (self.low..self.high / 1.12).contains(tick))
    }
}

pub fn chart(plan: &Plan) -> Result<String, Error> {
    let mut points = Vec::new();
    plan.setup.planner.for_each_layout(&plan.space, |e| {
        points.push((e.memory.total().gib(), e.time.total().0))
    });
    points.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    let best = &plan.layouts[0];
    let usable = best.usable_memory.gib();
    let x = Axis::covering(
        points.iter().map(|point| point.0).chain([usable]),
        8.0 * usable,
        56.0,
        534.0,
    );
    let y = Axis::covering(
        points.iter().map(|point| point.1),
        10.0 * best.time.total().0,
        276.0,
        6.0,
    );

    let mut svg = String::from(
        r#"<svg viewBox="0 0 540 296" role="img" aria-label="Step time against memory">"#,
    );
    for tick in x.ticks() {
        write!(
            svg,
            r#"<path class="grid" d="M{0:.1} 6V276"/><text x="{0:.1}" y="291" class="middle">{1} GiB</text>"#,
            x.at(tick),
            tick as f32
        )?;
    }
    for tick in y.ticks() {
        write!(
            svg,
            r#"<path class="grid" d="M56 {0:.1}H534"/><text x="51" y="{0:.1}" dy="4" class="end">{1} s</text>"#,
            y.at(tick),
            tick as f32
        )?;
    }
    // Layouts that land on the same spot share a dot, which keeps the page small.
    for (fits, colour) in [(false, COLOURS[9]), (true, COLOURS[1])] {
        let chosen = points.iter().filter(|point| (point.0 <= usable) == fits);
        let spots: BTreeSet<_> = chosen
            .map(|point| (x.at(point.0) as u32 / 2 * 2, y.at(point.1) as u32 / 2 * 2))
            .collect();
        let dots: String = spots.iter().map(|(x, y)| format!("M{x} {y}h0")).collect();
        write!(
            svg,
            r#"<path d="{dots}" stroke="{colour}" stroke-width="3" stroke-linecap="round" opacity=".8"/>"#
        )?;
    }
    let (mut frontier, mut fastest) = (String::new(), f64::MAX);
    for &(memory, time) in &points {
        match (time < fastest, frontier.is_empty()) {
            (true, true) => write!(frontier, "M{:.1} {:.1}", x.at(memory), y.at(time))?,
            (true, false) => write!(frontier, "H{:.1}V{:.1}", x.at(memory), y.at(time))?,
            (false, _) => {}
        }
        fastest = fastest.min(time);
    }
    write!(
        svg,
        r#"<path d="{frontier}" fill="none" stroke="{}" stroke-width="1.5"/>"#,
        COLOURS[0]
    )?;
    write!(
        svg,
        r#"<path class="limit" d="M{:.1} 6V276"/>"#,
        x.at(usable)
    )?;
    for (index, estimate) in plan.layouts.iter().enumerate().take(50).rev() {
        let (cx, cy) = (
            x.at(estimate.memory.total().gib()),
            y.at(estimate.time.total().0),
        );
        let (radius, colour) = if index == 0 {
            (5, COLOURS[10])
        } else {
            (3, COLOURS[5])
        };
        let name = escape(&format!("{}: {}", index + 1, estimate.layout));
        write!(
            svg,
            r#"<circle cx="{cx:.1}" cy="{cy:.1}" r="{radius}" fill="{colour}"><title>{name}</title></circle>"#
        )?;
    }
    let keys = [
        ("first", 10),
        ("others listed", 5),
        ("fits", 1),
        ("does not fit", 9),
        ("fastest for its memory", 0),
    ];
    let body = svg
        + "</svg>"
        + &legend(
            keys.into_iter()
                .map(|(name, colour)| (name, COLOURS[colour])),
        );
    Ok(section(
        "Time against memory",
        &format!(
            "All {} layouts. Those off the scale lie on its edge.",
            points.len()
        ),
        &body,
    ))
}
