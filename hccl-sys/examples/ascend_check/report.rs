//! The findings of all ranks of this server, as a table and as JSON.

use std::io::{self, Write};

use hccl_sys::schedule::Device;
use serde_json::{Value, json};

use super::cases::Case;
use super::measure::{Finding, Outcome};

/// The variables that change how HCCL behaves. No other is reported.
const VARIABLES: [&str; 6] = [
    "HCCL_ALGO",
    "HCCL_BUFFSIZE",
    "HCCL_DETERMINISTIC",
    "HCCL_EXEC_TIMEOUT",
    "HCCL_OP_EXPANSION_MODE",
    "HCCL_OP_RETRY_ENABLE",
];

pub const HEADING: &str = "type    elements  adds on  ours wrong  HCCL differs     \
    ours µs     HCCL µs  ours/HCCL  values    queueing";

pub fn machine(device: &Device) -> Value {
    let library = device.library();
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    // SAFETY: the first writes three numbers, and the second takes nothing.
    let (status, capability) = unsafe {
        (
            library.aclrtGetVersion(&mut major, &mut minor, &mut patch),
            library.HcclGetCommConfigCapability(),
        )
    };
    let is_known = status.is_ok_and(|status| status == hccl_sys::ACL_SUCCESS);
    let variables = VARIABLES
        .into_iter()
        .filter_map(|name| Some((name, std::env::var(name).ok()?)));
    json!({
        "chip": device.chip(),
        "saturates": device.saturates(),
        "hccl_sys_version": env!("CARGO_PKG_VERSION"),
        "acl_version": is_known.then(|| format!("{major}.{minor}.{patch}")),
        "hccl_config_capability": capability.ok(),
        "environment": variables.collect::<Value>(),
    })
}

/// One case, with each figure from the rank where it is worst.
pub struct Row {
    case: Case,
    worst: Finding,
}

fn worst<'a>(outcomes: impl Iterator<Item = &'a Outcome> + Clone) -> Outcome {
    let time = outcomes
        .clone()
        .map(|outcome| outcome.time)
        .max()
        .unwrap_or_default();
    let furthest =
        outcomes.max_by_key(|outcome| (outcome.differences.wrong, outcome.differences.other_nans));
    Outcome {
        time,
        ..furthest.expect("a server has a device").clone()
    }
}

fn microseconds(outcome: &Outcome) -> f64 {
    outcome.time.as_secs_f64() * 1e6
}

impl Row {
    pub fn new(case: Case, findings: &[&Finding]) -> Self {
        let worst = Finding {
            adds_on_device: findings.iter().all(|finding| finding.adds_on_device),
            ours: worst(findings.iter().map(|finding| &finding.ours)),
            vendors: worst(findings.iter().map(|finding| &finding.vendors)),
        };
        Self { case, worst }
    }

    pub fn is_right(&self) -> bool {
        self.worst.ours.differences.wrong == 0
    }

    fn adds_on(&self) -> &'static str {
        if self.worst.adds_on_device {
            "device"
        } else {
            "host"
        }
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let Case {
            values,
            dtype,
            elements,
            queueing,
            ..
        } = self.case;
        let [wrong, differs] =
            [&self.worst.ours, &self.worst.vendors].map(|outcome| outcome.differences.wrong);
        let [ours, theirs] = [&self.worst.ours, &self.worst.vendors].map(microseconds);
        write!(
            out,
            "{dtype:<4}  {elements:>10}  {:<7}  {wrong:>10}  {differs:>12}  ",
            self.adds_on()
        )?;
        writeln!(
            out,
            "{ours:>10.1}  {theirs:>10.1}  {:>9.2}  {:<8}  {}",
            ours / theirs,
            values.name(),
            queueing.name()
        )
    }

    pub fn to_json(&self) -> Value {
        let outcome = |outcome: &Outcome| {
            json!({
                "differing_elements": outcome.differences.wrong,
                "nans_with_other_bits": outcome.differences.other_nans,
                "sha256": outcome.digest,
                "microseconds": microseconds(outcome),
            })
        };
        json!({
            "values": self.case.values.name(),
            "dtype": self.case.dtype.to_string(),
            "elements": self.case.elements,
            "queueing": self.case.queueing.name(),
            "adds_on": self.adds_on(),
            "ours": outcome(&self.worst.ours),
            "hccl": outcome(&self.worst.vendors),
        })
    }
}
