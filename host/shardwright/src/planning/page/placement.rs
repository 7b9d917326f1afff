//! Which stage and which tensor-parallel rank each device of each server holds.

use std::fmt::Write;

use shardwright_topology::Rank;

use super::{COLOURS, Plan, section};

const MOST_DEVICES: u32 = 512;
const CELL: u32 = 14;

fn stage_colour(stage: u32) -> &'static str {
    COLOURS[[0, 5, 2, 7, 3, 11, 10, 8][stage as usize % 8]]
}

pub fn chart(plan: &Plan) -> anyhow::Result<String> {
    let (planner, best) = (&plan.setup.planner, &plan.layouts[0]);
    let devices = planner.job().devices;
    let levels = planner.cluster().machine().levels();
    let meshes = best.meshes()?;
    let per_server = levels.per_server().unwrap_or(devices).min(devices);
    let servers = devices.div_ceil(per_server);
    let shown = (MOST_DEVICES / per_server).clamp(1, servers);
    let across = per_server.min(32);
    let (width, height) = (
        across * CELL + 22,
        per_server.min(MOST_DEVICES).div_ceil(across) * CELL + 4,
    );
    let columns = (544 / width).max(1);

    let mut svg = format!(
        r#"<svg viewBox="0 0 544 {}" role="img" aria-label="Ranks on servers">"#,
        shown.div_ceil(columns) * height
    );
    for slot in 0..shown {
        // A large job is sampled evenly, so that its stages still show.
        let server = (u64::from(slot) * u64::from(servers) / u64::from(shown)) as u32;
        let (left, top) = (slot % columns * width + 20, slot / columns * height);
        write!(
            svg,
            r#"<text x="{}" y="{}" class="end" font-size="8">{server}</text>"#,
            left - 2,
            top + 10
        )?;
        for (device, rank) in (0..per_server.min(MOST_DEVICES)).zip(server * per_server..devices) {
            let (x, y) = (left + device % across * CELL, top + device / across * CELL);
            let at = |axis| meshes.dense().coordinate(Rank(rank), axis);
            let [pp, dp, cp, tp] = [at("pp")?, at("dp")?, at("cp")?, at("tp")?];
            let (colour, opacity) = (stage_colour(pp), if dp % 2 == 0 { "1" } else { ".65" });
            write!(
                svg,
                r#"<rect x="{x}" y="{y}" width="13" height="13" rx="2" fill="{colour}" opacity="{opacity}">"#
            )?;
            write!(
                svg,
                "<title>rank {rank}: stage {pp}, dp {dp}, cp {cp}, tp {tp}</title></rect>"
            )?;
            write!(
                svg,
                r#"<text x="{}.5" y="{}" class="inside">{tp}</text>"#,
                x + 6,
                y + 10
            )?;
        }
    }
    svg += "</svg><ul>";

    let dense = ["tp", "cp", "dp", "pp"].map(|axis| (axis, meshes.dense(), axis));
    let experts = [
        ("etp", meshes.expert(), "tp"),
        ("ep", meshes.expert(), "ep"),
    ];
    let has_experts = planner.model().architecture().experts.is_some();
    let experts = experts.into_iter().filter(|_| has_experts);
    for (name, mesh, axis) in dense.into_iter().chain(experts) {
        if let Some(level) = levels.crossed(mesh, &[axis])? {
            let place = if level == 0 {
                "stay inside a server"
            } else {
                "cross between servers"
            };
            let rate = planner.cluster().machine().links()[level]
                .bandwidth()
                .gb_per_s();
            write!(
                svg,
                "<li>{name} groups of {} {place}, at {rate} GB/s a device.</li>",
                mesh.axis_size(axis)?
            )?;
        }
    }
    let which = if shown < servers {
        format!("{shown} of its {servers} servers")
    } else {
        "its servers".to_owned()
    };
    let remark = format!(
        "The first layout on {which}. Colour is the stage, the number the tp rank; replicas alternate in shade."
    );
    Ok(section("Placement", &remark, &(svg + "</ul>")))
}
