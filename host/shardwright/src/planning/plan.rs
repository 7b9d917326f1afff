//! `plan`: the best layouts for a job.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{anyhow, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use shardwright_config_io::input::parse_size;
use shardwright_cost_model::{Estimate, Framework, Launch, Offload, Space};
use shardwright_topology::Bytes;

use super::job_args::{JobArgs, ProfileArgs, Setup};
use super::layout_args::positive;
use super::report::{self, estimate_json, gib, warn};
use super::{caveats, launch, page, save};
use crate::output::{Answer, Output, Streamed, printable};
use shardwright_config_io::keys::LayoutKeys;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A Hugging Face config.json, or a folder that holds one
    model: PathBuf,
    /// How many layouts to show
    #[arg(long, value_name = "K", default_value = "10", value_parser = positive)]
    top: u32,
    /// Save the best layout with its job, for the --layout of other commands
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Also write the plan as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Offer only layouts that leave this much usable memory free, such as 4GiB
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = headroom)]
    headroom: Bytes,
    /// Also try keeping activations or the optimizer in the host's memory
    #[arg(long, conflicts_with = "offload")]
    allow_offload: bool,
    /// Leave out what no published recipe uses, such as ZeRO-2
    #[arg(long)]
    backed_only: bool,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    layout: LayoutKeys,
    #[command(flatten)]
    profile: ProfileArgs,
}

fn headroom(text: &str) -> anyhow::Result<Bytes> {
    match parse_size(text)? {
        size @ 1..1024 => bail!("that is {size} bytes; give it a unit, as in {size}GiB"),
        size => Ok(Bytes(size)),
    }
}

/// A finished search.
pub struct Plan {
    pub setup: Setup,
    pub space: Space,
    pub searched: u64,
    /// Fastest first, and never empty.
    pub layouts: Vec<Estimate>,
    /// The fastest that published recipes back, if the first is not one.
    pub backed: Option<Estimate>,
    pub launches: Vec<Launch>,
}

impl Plan {
    /// The trainers that run on this cluster's kind of device.
    pub fn shown_launches(&self) -> impl Iterator<Item = &Launch> {
        let framework = self.setup.planner.profile().framework();
        let is_ascend = self.setup.cluster.is_ascend()
            || matches!(framework, Framework::MindSpeed | Framework::MindFormers);
        self.launches
            .iter()
            .filter(move |launch| launch.trainer.is_for_ascend() == is_ascend)
    }

    /// What a reader should know before acting on it, a sentence each.
    pub fn notes(&self) -> Vec<String> {
        let (planner, best) = (&self.setup.planner, &self.layouts[0]);
        let (usable, whole) = (
            best.usable_memory.gib(),
            planner.cluster().device().memory().gib(),
        );
        let thin = best.advised_headroom().map(Bytes::gib).map(|enough| {
            format!("The first layout's headroom is within the estimate's error; --headroom {enough}GiB keeps clear of it.")
        });
        let headroom = format!(
            "Headroom is what is left of the {} that tensors can use, of {whole:.0} GiB.",
            gib(usable)
        );
        let unmeasured = caveats::line(&caveats::unmeasured(&self.setup, &self.layouts));
        let thanks = report::thanks_to(planner, &best.layout, self.space.headroom);
        let stages = best
            .layout
            .stage_layers
            .map(|sizes| format!("The first layout's chunks have {sizes} layers."));
        let backed = self.backed.map(|backed| {
            format!(
                "No published recipe is like the first layout. The fastest that they back is {} ({}); --backed-only keeps to those.",
                backed.layout,
                report::duration(backed.time.total())
            )
        });
        [
            thanks.map(|words| format!("The first layout fits {words}.")),
            stages,
            Some(headroom),
            thin,
            report::cost_of_identical_bits(planner, best),
            unmeasured,
            backed,
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}

pub fn run(args: &Args, out: &mut Output) -> anyhow::Result<Answer> {
    if let (Some(layout), Some(page)) = (&args.output, &args.html) {
        ensure!(
            layout != page,
            "--output and --html are both {}",
            page.display()
        );
    }
    let setup = args.job.load(&args.model, &args.profile)?;
    let mut space = args.layout.space()?;
    space.headroom = args.headroom;
    space.backed_only = args.backed_only;
    space.offload = space.offload.filter(|_| !args.allow_offload);

    let found = setup
        .planner
        .plan(&space, args.top)
        .map_err(|rejection| anyhow!("no layout can start: {rejection}"))?;
    let Some(best) = found.layouts.first() else {
        if args.html.is_some() {
            warn("no page is written, since nothing fits");
        }
        if args.output.is_some() {
            warn("no layout is saved, since nothing fits");
        }
        nothing_fits(&setup, &space, &found, out)?;
        return Ok(Answer::No);
    };

    if let Some(path) = &args.output {
        save::layout(path, &best.layout, &setup)?;
    }
    let plan = Plan {
        setup,
        space,
        searched: found.searched,
        layouts: found.layouts,
        backed: found.backed,
        launches: found.launches,
    };
    if let Some(path) = &args.html {
        save::text(path, &page::render(&plan)?, &plan.setup)?;
    }
    if out.wants_json() {
        let launches = plan.launches.iter();
        let launches: Value = launches
            .map(|launch| (launch.trainer.name(), launch::json(launch)))
            .collect();
        let rest = json!({
        "backed": plan.backed.map(|backed| estimate_json(&plan.setup.planner, &backed)),
        "launch": launches,
        });
        out.json(&summary_json(
            &plan.setup,
            plan.searched,
            &plan.layouts,
            rest,
        ))?;
    } else {
        describe(&plan, out)?;
        if let Some(path) = &args.output {
            let path = printable(&path.display().to_string());
            writeln!(
                out,
                "\nSaved the first layout as {path}; pass it as --layout."
            )?;
        }
    }
    Ok(Answer::Yes)
}

/// `rest` is an object with the keys that come last.
fn summary_json(setup: &Setup, searched: u64, layouts: &[Estimate], rest: Value) -> impl Serialize {
    #[derive(Serialize)]
    struct Summary<L> {
        parameters: u64,
        seq_len: u32,
        global_batch: u32,
        searched: u64,
        layouts: L,
        unmeasured: Vec<String>,
        #[serde(flatten)]
        rest: Value,
    }
    let planner = &setup.planner;
    Summary {
        parameters: planner.model().parameters().0,
        seq_len: planner.job().seq_len,
        global_batch: planner.job().global_batch,
        searched,
        layouts: Streamed(
            layouts
                .iter()
                .map(|estimate| estimate_json(planner, estimate)),
        ),
        unmeasured: caveats::unmeasured(setup, layouts),
        rest,
    }
}

fn describe(plan: &Plan, out: &mut Output) -> anyhow::Result<()> {
    writeln!(
        out,
        "{}: {}",
        report::title(&plan.setup),
        report::subtitle(&plan.setup.planner)
    )?;
    writeln!(
        out,
        "The fastest that fit, of {} layouts searched:\n",
        plan.searched
    )?;
    let (header, rows) = report::ranking(&plan.layouts);
    out.table(&header, rows)?;
    writeln!(out, "\n{}", plan.notes().join("\n"))?;
    for launch in plan.shown_launches() {
        writeln!(out, "\n{}", launch::heading(launch))?;
        for line in launch::lines(launch) {
            writeln!(out, "  {line}")?;
        }
    }
    Ok(())
}

fn nothing_fits(
    setup: &Setup,
    space: &Space,
    search: &shardwright_cost_model::Plan,
    out: &mut Output,
) -> anyhow::Result<()> {
    let Some(nearest) = search.nearest_miss else {
        bail!("no layout agrees with these flags")
    };
    let short = space.headroom.gib() - nearest.headroom_gib();
    if out.wants_json() {
        let nearest = estimate_json(&setup.planner, &nearest);
        let rest = json!({"nearest": nearest, "misses_by_gib": short});
        return Ok(out.json(&summary_json(setup, search.searched, &[], rest))?);
    }
    writeln!(
        out,
        "{}: {}",
        report::title(setup),
        report::subtitle(&setup.planner)
    )?;
    writeln!(
        out,
        "Nothing fits, of {} layouts searched. The nearest misses by {}:",
        search.searched,
        gib(short)
    )?;
    let allowed = gib((nearest.usable_memory.gib() - space.headroom.gib()).max(0.0));
    writeln!(
        out,
        "  {} needs {}, and {allowed} is usable.",
        nearest.layout,
        gib(nearest.memory.total().gib())
    )?;
    let offload = if space.offload == Some(Offload::None) {
        ", or --allow-offload"
    } else {
        ""
    };
    Ok(writeln!(
        out,
        "Try more devices, shorter sequences, fewer pinned choices or --optimizer-state-bytes 8{offload}."
    )?)
}
