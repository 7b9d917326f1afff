//! What the pages and their charts share.

use maud::{DOCTYPE, Markup, PreEscaped, html};

pub const BLUE: &str = "#2f6fb5";
pub const SKY: &str = "#62a8dc";
pub const TEAL: &str = "#4fb3a0";
pub const VIOLET: &str = "#8d7cc9";
pub const SLATE: &str = "#6d7682";
pub const ORANGE: &str = "#e0862f";
pub const YELLOW: &str = "#e6bd3f";
pub const PINK: &str = "#cf5a8c";
pub const BROWN: &str = "#a8704a";
pub const GREY: &str = "#b9c0c9";
pub const RED: &str = "#d2493f";
pub const GREEN: &str = "#5c9e45";
pub const OLIVE: &str = "#99a833";

/// A coordinate, to a tenth of a pixel.
pub fn px(coordinate: f64) -> String {
    format!("{coordinate:.1}")
}

pub fn svg(label: &str, width: u32, height: u32, shapes: Markup) -> Markup {
    html! { svg viewBox={ "0 0 " (width) " " (height) } role="img" aria-label=(label) { (shapes) } }
}

/// Each entry is a name and its colour.
pub fn legend<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Markup {
    html! {
        p.legend { @for (name, colour) in entries { span { i style={ "background:" (colour) } {} (name) } } }
    }
}

pub fn section(title: &str, remark: &str, body: Markup) -> Markup {
    html! { section { h2 { (title) } p.remark { (remark) } (body) } }
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Markup {
    html! {
        div.scroll {
            table {
                tr { @for cell in header { th { (cell) } } }
                @for row in rows { tr { @for cell in row { td { (cell) } } } }
            }
        }
    }
}

/// A whole page, with its main `figures` by name above the `body`.
pub fn document(title: &str, subtitle: &str, figures: &[(&str, String)], body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (title) }
                p.remark { (subtitle) }
                dl { @for (name, value) in figures { div { dt { (name) } dd { (value) } } } }
                (body)
            }
        }
    };
    page.into_string() + "\n"
}

/// A logarithmic axis from `start` to `end` pixels.
pub struct Axis {
    low: f64,
    high: f64,
    start: f64,
    end: f64,
}

impl Axis {
    /// It covers the values, but no more than `most`, so that hopeless layouts do not squash the
    /// rest.
    pub fn covering(
        values: impl Iterator<Item = f64> + Clone,
        most: f64,
        [start, end]: [f64; 2],
    ) -> Self {
        let low = values.clone().fold(f64::MAX, f64::min) / 1.15;
        let high = values.fold(0.0, f64::max).min(most) * 1.15;
        Self {
            low,
            high,
            start,
            end,
        }
    }

    pub fn at(&self, value: f64) -> f64 {
        self.start
            + (self.end - self.start)
                * ((value / self.low).ln() / (self.high / self.low).ln()).min(1.0)
    }

    pub fn ticks(&self) -> impl Iterator<Item = f64> {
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
