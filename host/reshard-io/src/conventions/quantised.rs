//! Which tensors make up a quantised weight.

use crate::state_dict::can_round;
use crate::view::Views;

/// The tensor that holds a module's quantised values, and what it needs beside it. Any name of a list will do.
const PAYLOADS: [(&str, &[&[&str]]); 3] = [
    ("qweight", &[&["scales"], &["qzeros", "zeros"]]),
    ("weight_packed", &[&["weight_scale"]]),
    (
        "weight",
        &[&[
            "weight_scale_inv",
            "weight_scale",
            "scale",
            "scales",
            "deq_scale",
            "SCB",
            "weight.absmax",
        ]],
    ),
];

/// Words in the names of what quantisers keep beside the values.
const AUXILIARY: [&str; 9] = [
    "scale", "zero", "offset", "amax", "absmax", "quant_", "g_idx", "SCB", "shape",
];

fn is_auxiliary(own: &str) -> bool {
    AUXILIARY.iter().any(|word| own.contains(word))
}

/// The tensors whose names start with `start`, by the rest of their names.
fn under<'a>(
    views: &'a Views,
    start: &'a str,
) -> impl Iterator<Item = (&'a str, &'a crate::view::View)> {
    let following = views.range(start.to_owned()..);
    following.map_while(move |(name, view)| Some((name.strip_prefix(start)?, view)))
}

/// Whether the module whose tensors start with `module` has a quantised weight. bitsandbytes may store its
/// packed bytes under a floating-point type.
fn is_quantised(views: &Views, module: &str) -> bool {
    let own = |name: &str| views.get(&format!("{module}{name}"));
    let mut payloads =
        PAYLOADS
            .iter()
            .map(|(name, _)| *name)
            .chain(["W_q", "codes", "weight._data"]);
    payloads.any(|name| own(name).is_some_and(|view| !can_round(view.dtype)))
        || own("weight.absmax").is_some()
}

/// Whether rounding this tensor would change what a quantised weight stands for.
pub(super) fn is_part_of_weight(views: &Views, name: &str) -> bool {
    let (module, own) = match name.rfind(".weight.").or(name.rfind('.')) {
        Some(dot) => name.split_at(dot + 1),
        None => ("", name),
    };
    let is_calibration = ["scale", "zero_point", "amax", "cache_offset"]
        .iter()
        .any(|word| own.contains(word));
    is_calibration || (own != "bias" && is_quantised(views, module))
}

/// What a quantised model lacks of the weight that the plain one calls `name`.
pub(super) fn missing(views: &Views, name: &str) -> Option<String> {
    let Some(module) = name.strip_suffix("weight") else {
        // Stacked experts are bare tensors, which MXFP4 stores as two.
        let parts = ["_blocks", "_scales"].map(|ending| format!("{name}{ending}"));
        return match parts.iter().find(|part| !views.contains_key(*part)) {
            _ if views.contains_key(name) => None,
            Some(part) if parts.iter().any(|part| views.contains_key(part)) => Some(part.clone()),
            lacking => lacking.map(|_| name.into()),
        };
    };
    let has = |own: &&str| views.contains_key(&format!("{module}{own}"));
    // Another quantiser has names of its own.
    let has_own_names = |known: &str| {
        under(views, module).any(|(own, _)| !is_auxiliary(own) && !["bias", known].contains(&own))
    };
    let Some((payload, needs)) = PAYLOADS.iter().find(|(payload, _)| has(payload)) else {
        return (!has_own_names("")).then(|| name.into());
    };
    let is_plain = views
        .get(name)
        .is_some_and(|weight| weight.dtype.size().bits() > 8);
    let mut needs = needs
        .iter()
        .filter(|_| !is_plain && !has_own_names(payload));
    needs
        .find(|any| !any.iter().any(has))
        .map(|any| format!("{module}{}", any[0]))
}
