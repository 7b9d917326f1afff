//! What the page's charts share.

use maud::{Markup, html};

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
