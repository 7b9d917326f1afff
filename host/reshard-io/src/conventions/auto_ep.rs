//! The names that DeepSpeed's AutoEP gives the layers with experts that it replaces in a model of transformers.

use crate::view::{Mismatch, View, Views};

const GATES: &str = "experts.w1";

/// Back to the names of a live model. Tensors that do not fit keep theirs, for the config to refuse.
pub(super) fn to_live(mut views: Views) -> Views {
    let layers = views.keys().filter_map(|name| name.strip_suffix(GATES));
    for layer in Vec::from_iter(layers.map(str::to_owned)) {
        let name = |part: &str| format!("{layer}{part}");
        let [Some(gates), Some(ups)] = [GATES, "experts.w3"].map(|part| views.get(&name(part)))
        else {
            continue;
        };
        let Ok(fused) = fused(gates, ups) else {
            continue;
        };
        views.remove(&name(GATES));
        views.remove(&name("experts.w3"));
        views.insert(name("experts.gate_up_proj"), fused);

        // The router may also be reached under its old module's name.
        let mut renames = vec![
            ("experts.w2", "experts.down_proj"),
            ("router.gate.", "gate."),
            ("gate.gate.", "gate."),
            (
                "router.e_score_correction_bias",
                "gate.e_score_correction_bias",
            ),
        ];
        if views.contains_key(&name("shared_experts_gate.weight")) {
            renames.extend([
                ("shared_experts.", "shared_expert."),
                ("shared_experts_gate.", "shared_expert_gate."),
            ]);
        }
        for (old, new) in renames {
            let start = name(old);
            let within = views
                .range(start.clone()..)
                .take_while(|(own, _)| own.starts_with(&start));
            for (own, view) in Vec::from_iter(within.map(|(own, view)| (own.clone(), view.clone())))
            {
                if *views
                    .entry(name(new) + &own[start.len()..])
                    .or_insert(view.clone())
                    == view
                {
                    views.remove(&own);
                }
            }
        }
    }
    views
}

/// Each expert's gate, and below it its up projection.
fn fused(gates: &View, ups: &View) -> Result<View, Mismatch> {
    if gates.shape.len() != 3 || gates.shape != ups.shape {
        return Err("they are not stacks of one shape".into());
    }
    let mut whole = gates.as_part(1, 0, 2)?;
    whole.merge(ups.as_part(1, 1, 2)?).map(|()| whole)
}
