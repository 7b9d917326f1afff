//! Serving estimates in words and in rows, for the terminal and the page alike.

use shardwright_commands::{ServingPlanReport, ServingSetup};
use shardwright_cost_model::Launch;
use shardwright_cost_model::serving::{
    Bound, Deployment, Role, ServingEstimate, WeightType, WorkerLaunch,
};

use crate::output::printable;
use crate::planning::words::{duration, rounded};

pub fn title(setup: &ServingSetup, devices: u32) -> String {
    printable(&format!(
        "{} on {devices} × {}",
        setup.model_name,
        setup.cluster.name()
    ))
}

pub fn subtitle(
    setup: &ServingSetup,
    deployment: &Deployment,
    lengths: Option<[u32; 2]>,
) -> String {
    let parameters = rounded(setup.planner.served().model.parameters().0 as f64);
    let mut words = format!(
        "{parameters} parameters in {}, a cache in {}",
        deployment.weights, deployment.cache
    );
    if let Some([input, output]) = lengths {
        words += &format!(", {input} tokens in and {output} out");
    }
    if let Some(drafts) = deployment.speculation {
        words += &format!(", drafts of {} by {}", drafts.draft_tokens, drafts.method);
    }
    words
}

pub fn plan_subtitle(plan: &ServingPlanReport) -> String {
    let workload = &plan.space.workload;
    subtitle(
        &plan.setup,
        &plan.space.fixed,
        Some([workload.input_len, workload.output_len]),
    )
}

/// Numbered deployments as a header and rows.
pub fn ranking(found: &[(ServingEstimate, Bound)]) -> (Vec<&'static str>, Vec<Vec<String>>) {
    let has_prefill = found.iter().any(|(estimate, _)| estimate.prefill.is_some());
    let mut header = vec!["#", "engine", "workers"];
    header.extend(has_prefill.then_some("prefill workers"));
    header.extend(["clients", "TPOT", "TTFT", "tokens/s", "a device", "bound"]);
    let row = |(place, (estimate, bound)): (usize, &(ServingEstimate, Bound))| {
        let (deployment, pace) = (&estimate.deployment, estimate.pace?);
        let mut cells = vec![
            place.to_string(),
            deployment.engine.to_string(),
            deployment.decode.to_string(),
        ];
        cells.extend(has_prefill.then(|| {
            deployment
                .prefill
                .map_or_else(|| "none".into(), |pool| pool.to_string())
        }));
        cells.extend([
            estimate.workload?.concurrency.to_string(),
            duration(pace.tpot),
            duration(pace.ttft),
            rounded(pace.tokens_per_second),
            format!("{:.0}", estimate.tokens_per_second_per_device()?),
            bound.to_string(),
        ]);
        Some(cells)
    };
    (header, (1..).zip(found).filter_map(row).collect())
}

/// Where no published run backs an estimate.
pub fn unmeasured(setup: &ServingSetup, deployment: &Deployment) -> Option<String> {
    let features = printable(&setup.unmeasured(deployment).join(", "));
    (!features.is_empty())
        .then(|| format!("Little or no measurement backs this estimate for: {features}."))
}

/// What a reader should know before acting on a plan, a sentence each.
pub fn notes(plan: &ServingPlanReport, (best, bound): &(ServingEstimate, Bound)) -> Vec<String> {
    let idle = plan.space.devices - best.deployment.devices();
    let notes = [
        Some(format!("The first is bounded by {}.", bound.description())),
        (idle > 0).then(|| format!("It leaves {idle} of the devices idle.")),
        plan.space
            .max_tpot
            .is_none()
            .then(|| "Without --max-tpot-ms, latency counts for nothing.".to_owned()),
        Some(
            "Times are means, and often a tenth or more off, so measure before you promise them."
                .to_owned(),
        ),
        unmeasured(&plan.setup, &best.deployment),
    ];
    notes.into_iter().flatten().collect()
}

/// For each pool: a heading, and the lines for a shell.
pub fn launches(
    setup: &ServingSetup,
    deployment: &Deployment,
    launches: &[(Role, WorkerLaunch)],
) -> Vec<(String, Vec<String>)> {
    if launches.is_empty() {
        return vec![(
            format!("No flags are known for {}.", deployment.engine),
            Vec::new(),
        )];
    }
    let weights = deployment.weights;
    let quantises = |launch: &WorkerLaunch| {
        launch
            .flags
            .iter()
            .any(|flag| *flag == ["--quantization", "fp8"])
    };
    let block = |(role, launch): &(Role, WorkerLaunch)| {
        let kind = if launches.len() > 1 {
            format!("{role} worker")
        } else {
            "worker".to_owned()
        };
        let is_ready = !WeightType::is_quantised(weights)
            || setup.planner.served().is_quantised
            || quantises(launch);
        let checkpoint = if is_ready {
            String::new()
        } else {
            format!(", with a checkpoint in {weights}")
        };
        (
            format!("Each {kind}, for {}{checkpoint}:", launch.release),
            shell_lines(launch),
        )
    };
    launches.iter().map(block).collect()
}

fn shell_lines(launch: &WorkerLaunch) -> Vec<String> {
    let mut lines = Vec::from_iter(
        launch
            .environment
            .iter()
            .map(|(name, value)| format!("export {name}={value}")),
    );
    if let Some((name, text)) = &launch.file {
        lines.push(format!("# in {name}:"));
        lines.extend(text.lines().map(|line| format!("#   {line}")));
    }
    if launch.command.is_empty() {
        return lines;
    }
    let command = vec![launch.command.iter().map(|&word| word.to_owned()).collect()];
    let first_host = launch.host_flags.first().cloned().unwrap_or_default();
    lines.extend(Launch::continued_lines(
        &[command, launch.flags.clone(), first_host].concat(),
    ));
    for (host, flags) in launch.host_flags.iter().enumerate().skip(1) {
        // The last host shows how the numbers go on.
        if host == 1 || host + 1 == launch.host_flags.len() {
            lines.push(format!(
                "# host {host} ends instead with: {}",
                flags.concat().join(" ")
            ));
        }
    }
    lines
}
