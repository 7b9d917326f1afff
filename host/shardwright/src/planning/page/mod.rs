//! A plan as one page, with no script and nothing to fetch. The templates escape all that is put in them.

mod breakdown;
pub mod parts;
mod placement;
mod timeline;
mod trade_off;

use maud::html;
use shardwright_commands::{Error, PlanReport};
use shardwright_cost_model::Estimate;

use super::words::{self, duration, gib, percent, rounded};
use parts::{document, section, table};

pub fn render(plan: &PlanReport, best: &Estimate) -> Result<String, Error> {
    let (planner, layouts) = (&plan.setup.planner, &plan.found.layouts);
    let title = words::title(&plan.setup);
    let figures = [
        ("fastest layout", best.layout.to_string()),
        ("step", duration(best.time.total())),
        ("MFU", percent(best.mfu)),
        ("tokens a second", rounded(planner.tokens_per_second(best))),
        ("memory headroom", gib(best.headroom_gib())),
    ];
    let (header, rows) = words::ranking(layouts);
    let body = html! {
        (section("Layouts", &format!("The fastest that fit, of {} searched.", plan.found.searched), html! {
            (table(&header, rows))
            ul { @for note in words::notes(plan, best) { li { (note) } } }
        }))
        div.pairs {
            (breakdown::time(layouts))
            (breakdown::memory(layouts, best.usable_memory.gib()))
            (trade_off::chart(plan, best))
            (placement::chart(planner, best)?)
        }
        (timeline::chart(planner, best)?)
        (section("Launching", "Add the flags for your model, data and optimizer.", html! {
            @for (heading, lines) in words::launches(plan) { p { (heading) } pre { (lines.join("\n")) } }
        }))
    };
    Ok(document(&title, &words::subtitle(planner), &figures, body))
}
