//! Which stage and which tensor-parallel rank each device of each server holds.

use maud::{Markup, html};
use shardwright_commands::Error;
use shardwright_cost_model::{Estimate, Planner};
use shardwright_topology::{Mesh, Rank};

use super::parts::*;

const MOST_DEVICES: u32 = 512;
const CELL: u32 = 14;
const WIDTH: u32 = 544;
const STAGE_COLOURS: [&str; 8] = [BLUE, ORANGE, TEAL, PINK, VIOLET, GREEN, RED, BROWN];

pub fn chart(planner: &Planner, best: &Estimate) -> Result<Markup, Error> {
    let devices = planner.job().devices;
    let meshes = best.meshes()?;
    let per_server = planner.cluster().machine().levels().per_server();
    let per_server = per_server.unwrap_or(devices).min(devices);
    let servers = devices.div_ceil(per_server);
    let shown = (MOST_DEVICES / per_server).clamp(1, servers);
    let across = per_server.min(32);
    let server_width = across * CELL + 22;
    let server_height = per_server.min(MOST_DEVICES).div_ceil(across) * CELL + 4;
    let columns = (WIDTH / server_width).max(1);
    let shapes = html! {
        @for slot in 0..shown {
            // A large job is sampled evenly, so that its stages still show.
            @let server = (u64::from(slot) * u64::from(servers) / u64::from(shown)) as u32;
            @let (left, top) = (slot % columns * server_width + 20, slot / columns * server_height);
            text.end x=(left - 2) y=(top + 10) font-size="8" { (server) }
            @for (device, rank) in (0..per_server.min(MOST_DEVICES)).zip(server * per_server..devices) {
                @let (x, y) = (left + device % across * CELL, top + device / across * CELL);
                @let at = |axis| meshes.dense().coordinate(Rank(rank), axis).unwrap_or(0);
                @let colour = STAGE_COLOURS[at("pp") as usize % STAGE_COLOURS.len()];
                @let opacity = if at("dp") % 2 == 0 { "1" } else { ".65" };
                rect x=(x) y=(y) width="13" height="13" rx="2" fill=(colour) opacity=(opacity) {
                    title {
                        "rank " (rank) ": stage " (at("pp"))
                        @for axis in ["dp", "cp", "tp"] { ", " (axis) " " (at(axis)) }
                    }
                }
                text.inside x={ (x + 6) ".5" } y=(y + 10) { (at("tp")) }
            }
        }
    };
    let body = html! {
        (svg("Ranks on servers", WIDTH, shown.div_ceil(columns) * server_height, shapes))
        ul {
            @for axis in ["tp", "cp", "dp", "pp"] { (link(planner, axis, meshes.dense(), axis)) }
            @if planner.model().architecture().experts.is_some() {
                (link(planner, "etp", meshes.expert(), "tp"))
                (link(planner, "ep", meshes.expert(), "ep"))
            }
        }
    };
    let which = if shown < servers {
        format!("{shown} of its {servers}")
    } else {
        "its".to_owned()
    };
    let remark = format!(
        "The first layout on {which} servers. Colour is the stage, the number the tp rank; \
         replicas alternate in shade."
    );
    Ok(section("Placement", &remark, body))
}

/// The link that the groups along an axis cross, unless they are lone ranks.
fn link(planner: &Planner, name: &str, mesh: &Mesh, axis: &str) -> Markup {
    let machine = planner.cluster().machine();
    html! {
        @if let (Ok(Some(level)), Ok(size)) = (machine.levels().crossed(mesh, &[axis]), mesh.axis_size(axis)) {
            @let place = if level == 0 { "stay inside a server" } else { "cross between servers" };
            @let rate = machine.links()[level].bandwidth().gb_per_s();
            li { (name) " groups of " (size) " " (place) ", at " (rate) " GB/s a device." }
        }
    }
}
